"""Loading batches of the size that an executor takes."""
