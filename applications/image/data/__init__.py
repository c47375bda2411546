"""Finds, reads and prepares labelled images."""
