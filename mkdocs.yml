site_name: ipukeras
theme: readthedocs
strict: true
hooks: [docs/site/hooks.py]
exclude_docs: site/
validation:
  anchors: warn
nav:
  - README.md
  - tutorial.md
  - Guides:
      - training.md
      - fine-tuning.md
      - applications.md
      - callbacks.md
      - tensorboard.md
      - files.md
      - steps.md
      - gpu.md
      - precision.md
      - memory.md
      - parallel.md
      - compiling.md
      - export.md
      - switching.md
      - troubleshooting.md
  - IPU code: [poptorch.md, popart.md, migrating.md]
  - Reference:
      - api.md
      - reference/command.md
      - reference/image.md
      - reference/resnet.md
      - reference/bert.md
      - reference/yolo.md
      - reference/formats.md
  - speed.md
  - architecture.md
  - CHANGELOG.md
