"""Shows detections on validation images, in TensorBoard."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ipukeras.applications.common.images import image_size
from ipukeras.applications.common.logged_pictures import log_picture
from ipukeras.applications.yolo.data.datasets import read_shrunk
from ipukeras.applications.yolo.detection import draw_detections
from ipukeras.callbacks import Callback

PICTURES = 4
PICTURE_SIDE = 512


class DetectionPreview(Callback):
    def __init__(self, detect: Callable, log_dir: str | os.PathLike[str], files: Sequence[Path]):
        super().__init__()
        self._detect = detect
        self._folder = Path(log_dir) / "detections"
        self._files = files[:: max(1, len(files) // PICTURES)][:PICTURES]

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        found = self._detect(self._files)
        with SummaryWriter(str(self._folder)) as writer:
            for index, (file, detections) in enumerate(zip(self._files, found, strict=True)):
                size = image_size(file)
                picture, scale = read_shrunk(file, size, PICTURE_SIDE), PICTURE_SIDE / max(size)
                scaled = [one | {"box": [x * scale for x in one["box"]]} for one in detections]
                log_picture(writer, f"detections/{index}", draw_detections(picture, scaled), epoch)
