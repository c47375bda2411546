"""Stands in for Graphcore's CNN trainer, with a checkpoint per epoch and the actions on those."""
