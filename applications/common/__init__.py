"""Holds what the applications share."""
