"""DPO with LoRA: `python preference_tuning.py [rows.jsonl]`, on `prompt`, `chosen`, `rejected`."""

import peft
import torch
import transformers
from sample_texts import load
from torch.nn import functional

import ipukeras as ik

NAME, BETA = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.1


class DPO(ik.Model):
    def log_probability(self, batch):
        logits = self(batch | {"labels": None}).logits[:, :-1]
        labels = batch["labels"][:, 1:]
        losses = functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return -losses.view_as(labels).sum(1)

    def margin(self, data):
        return self.log_probability(data["chosen"]) - self.log_probability(data["rejected"])

    def loss(self, data):
        with torch.no_grad(), self.module.disable_adapter():  # the base is the reference
            reference = self.margin(data)
        return -functional.logsigmoid(BETA * (self.margin(data) - reference)).mean()

    def train_step(self, data):
        return {"loss": self.minimize(self.loss, data)}


ik.set_random_seed(0)
base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
module = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM"))
model = DPO(module, processor=transformers.AutoTokenizer.from_pretrained(NAME))
model.compile("adamw", learning_rate=2e-4)
model.fit(load("preference", 32), batch_size=8, epochs=2)
model.save_pretrained("preferred")
