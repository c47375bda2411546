"""What `compile` sets up, and the loops of `fit`, `evaluate` and `predict`."""
