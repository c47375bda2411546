"""YOLOv4-P5: object detection."""
