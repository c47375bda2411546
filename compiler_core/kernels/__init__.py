"""Our own operators, and the choice between them and torch's."""
