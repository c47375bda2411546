"""A language model's logits, worked out in pieces so that they are never all in memory."""
