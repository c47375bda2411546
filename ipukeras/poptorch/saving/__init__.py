"""The `.poptorch` file."""
