"""Turns what users pass to `fit`, `evaluate` and `predict` into batches."""

from ipukeras.data.adapters import adapt, adapt_validation, split_off_tail
from ipukeras.data.batches import Batch, Normaliser
from ipukeras.data.feed import Feed
from ipukeras.data.rows import prepared
from ipukeras.data.sources import Source
