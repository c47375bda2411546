"""This package holds `PoplarExecutor`, and the steps of one call to it."""
