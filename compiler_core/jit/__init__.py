"""The compiled tier: when to compile a step, and how."""
