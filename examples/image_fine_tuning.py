"""Fine-tunes in two phases: `python image_fine_tuning.py images`, a folder a class. Needs timm."""

import sys

import timm
import torch
from torchvision.datasets import ImageFolder

import ipukeras as ik

ik.set_random_seed(0)
images = ImageFolder(sys.argv[1])
network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(images.classes))
images.transform = timm.data.create_transform(160)
training, validation = torch.utils.data.random_split(images, [0.8, 0.2])
model = ik.Model(network)

# The new head learns first, so that its early gradients cannot harm the pretrained layers.
model.freeze()
model.unfreeze("fc")
rate = ik.schedules.CosineDecay(1e-2)
model.compile("adamw", "crossentropy", ["accuracy"], learning_rate=rate, weight_decay=0.05)
model.fit(training, batch_size=16, validation_data=validation)

# Then all of it, and the earlier layers more slowly.
model.unfreeze()
peaks = {"fc": 2e-3, "layer4": 5e-4, "layer3": 2e-4, "*": 5e-5}
rates = {name: ik.schedules.CosineDecay(peak, warmup_steps=0.2) for name, peak in peaks.items()}
model.compile("adamw", "crossentropy", ["accuracy"], learning_rate=rates, weight_decay=0.05)
model.fit(training, batch_size=16, epochs=2, validation_data=validation)
model.save("tuned.pt")
