"""Turns rows of text into batches of tokens, with the model's processor."""
