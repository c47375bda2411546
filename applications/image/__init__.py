"""Image classification with any pretrained network. ResNet builds on it."""
