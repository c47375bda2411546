"""Images with boxes: finding, reading and augmenting them."""
