"""Detects objects with YOLOv4-P5."""
