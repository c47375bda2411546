"""Keeps a loss of the user's own exact when its batch is split."""
