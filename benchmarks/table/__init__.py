"""Times every kind of model through every method against a plain loop."""
