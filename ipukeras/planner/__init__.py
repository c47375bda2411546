"""The options that are left to us: `memory_limit`, balanced stages and `Model.plan`."""
