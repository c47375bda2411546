"""Keeps a GPU busy: updates that the host does not wait for, and passes replayed as CUDA graphs."""
