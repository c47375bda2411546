"""This package reads and writes `.poptorch` files."""
