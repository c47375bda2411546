"""Eager passes that do no work on padding, where that cannot change their result."""
