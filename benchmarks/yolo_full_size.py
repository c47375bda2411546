"""One update of the full-size YOLOv4-P5, in two stages with recomputation, against a plain loop.

python -m benchmarks.yolo_full_size [--image-size 64]

It needs about 4 GB and is too slow for the test suite. It fails if the two updates differ.
"""

import argparse
import copy

import torch
from torch.nn.utils import parameters_to_vector

from ipukeras.applications import YOLOv4P5

IMAGES, MICRO_BATCH_SIZE, RATE = 4, 2, 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image-size", type=int, default=64)
    side = parser.parse_args().image_size
    torch.manual_seed(0)
    model = YOLOv4P5(image_size=side)
    plain = copy.deepcopy(model.module)
    start = parameters_to_vector(plain.parameters()).detach()
    images = torch.randint(256, (IMAGES, 3, side, side), dtype=torch.uint8)
    boxes = (side * torch.rand(IMAGES, 5, 2, 2)).sort(2).values.flatten(2)
    targets = {"boxes": boxes, "labels": torch.randint(-1, 80, (IMAGES, 5))}

    model.compile(
        "sgd",
        learning_rate=RATE,
        clip_norm=None,
        micro_batch_size=MICRO_BATCH_SIZE,
        pipeline=["model.9"],
        recompute=True,
        jit_compile=False,
    )
    history = model.fit(images, targets, batch_size=IMAGES, shuffle=False, verbose=0)

    counts, total = plain.loss_denominators(images, targets), 0.0
    for rows in torch.arange(IMAGES).split(MICRO_BATCH_SIZE):
        sums = plain(images[rows], {name: value[rows] for name, value in targets.items()})["loss"]
        loss = sum(sums[term] / counts[term].clamp(min=1) for term in sums)
        loss.backward()
        total += loss.item()
    torch.optim.SGD(plain.parameters(), RATE).step()

    ours, expected = (parameters_to_vector(m.parameters()) - start for m in (model.module, plain))
    error = ((ours - expected).norm() / expected.norm()).item()
    print(f"parameters: {len(start):,}")
    print(f"loss: {history.history['loss'][0]:.6f} (plain loop: {total:.6f})")
    print(f"relative difference of the updates: {error:.1e}")
    torch.testing.assert_close(dict(model.module.named_buffers()), dict(plain.named_buffers()))
    if not error < 1e-3:
        raise SystemExit("The updates differ.")


if __name__ == "__main__":
    main()
