"""The ways to run a step in this process, and what every runner offers."""
