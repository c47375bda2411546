"""Classifies images with any pretrained network. ResNet builds on this package."""
