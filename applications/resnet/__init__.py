"""Classifies images with ResNet 18 to 152."""
