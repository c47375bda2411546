"""Shows a picture in TensorBoard."""

import io
from typing import Any

from PIL import Image


def log_picture(writer: Any, tag: str, picture: Image.Image, step: int) -> None:
    """Logs a JPEG. `add_image` makes a large PNG, whose every byte TensorBoard sums in Python."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    data = io.BytesIO()
    picture.convert("RGB").save(data, "JPEG", quality=90, subsampling=0)
    shape = {"height": picture.height, "width": picture.width, "colorspace": 3}
    image = Summary.Image(**shape, encoded_image_string=data.getvalue())
    writer.file_writer.add_summary(Summary(value=[Summary.Value(tag=tag, image=image)]), step)
