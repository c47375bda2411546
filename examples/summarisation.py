"""Keeps the best summariser by ROUGE: `python summarisation.py [rows.jsonl]`.

Each row has a `prompt`, and its summary or translation as the `completion`.
"""

import transformers
from sample_texts import load

import ipukeras as ik

NAME = "google-t5/t5-small"

ik.set_random_seed(0)
rows = load("completion", 160)
model = ik.Model(
    transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME),
    processor=transformers.AutoTokenizer.from_pretrained(NAME),
)
generation = {"max_new_tokens": 64, "num_beams": 2}
model.compile("adamw", metrics=["rouge", "bleu"], learning_rate=5e-4, generation=generation)
best = ik.callbacks.ModelCheckpoint(
    "summariser", monitor="val_rouge", save_best_only=True, save_pretrained=True
)
model.fit(rows, batch_size=8, epochs=3, validation_split=0.1, callbacks=[best])

model.load_weights("summariser")
print(model.generate(rows[-2:]))
