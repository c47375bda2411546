"""What the three applications share."""
