"""This package loads batches of the size that an executor takes."""
