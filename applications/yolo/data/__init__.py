"""Finds, reads and augments images with boxes."""
