"""Trains the nano detector on a VOC, YOLO or COCO data set, and prints what it finds in an image.

python examples/yolo_detection.py DATA [EPOCHS]
"""

import math
import sys

import ipukeras as ik
from ipukeras.applications import YOLOv4P5

BATCH_SIZE = 4


def main(path: str, epochs: int = 20) -> None:
    model = YOLOv4P5(classes=YOLOv4P5.classes_in(path), variant="nano")
    train, validation = model.load_data(path, "train", augment=True), model.load_data(path, "val")
    model.fit_anchors(train)

    updates = epochs * math.ceil(len(train) / BATCH_SIZE)
    warmup = updates // 20
    model.compile(learning_rate=ik.schedules.CosineDecay(3e-3, updates - warmup, 0.02, warmup))
    model.fit(
        train,
        batch_size=BATCH_SIZE,
        epochs=epochs,
        validation_data=validation,
        callbacks=[
            ik.callbacks.ModelCheckpoint("best.pt", monitor="val_map", save_best_only=True),
            ik.callbacks.TensorBoard("logs"),
            model.preview_callback("logs", validation),
        ],
    )

    (detections,) = ik.load_model("best.pt").detect(validation.samples[0].file)
    for found in detections:
        print(found["name"], f"{found['score']:.2f}", [round(x) for x in found["box"]])


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(sys.argv[1], *map(int, sys.argv[2:]))
