"""ResNet 18 to 152, for image classification."""
