"""LoRA on a language model: `python lora.py text.txt`, with a text on each line. Needs peft."""

import sys
from pathlib import Path

import peft
import transformers

import ipukeras as ik

NAME = "distilbert/distilgpt2"

ik.set_random_seed(0)
texts = list(filter(str.strip, Path(sys.argv[1]).read_text(encoding="utf-8-sig").splitlines()))
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, model_max_length=256)
base = transformers.AutoModelForCausalLM.from_pretrained(NAME)
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True)

model = ik.Model(peft.get_peft_model(base, lora), processor=tokenizer)
rate = ik.schedules.CosineDecay(2e-3, warmup_steps=0.1)
model.compile("adamw", learning_rate=rate, weight_decay=0.01, clip_norm=1.0)
best = ik.callbacks.ModelCheckpoint("adapter", save_best_only=True, save_pretrained=True)
model.fit(texts, batch_size=8, epochs=2, validation_split=0.1, callbacks=[best])

# From here on, no ipukeras is needed.
base = transformers.AutoModelForCausalLM.from_pretrained(NAME)
tuned = peft.PeftModel.from_pretrained(base, "adapter")
start = tokenizer(texts[0].split()[0], return_tensors="pt")
print(tokenizer.decode(tuned.generate(**start, max_new_tokens=20)[0]))
