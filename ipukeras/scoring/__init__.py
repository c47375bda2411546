"""Losses, metrics, and the objectives that call the module and score its outputs."""
