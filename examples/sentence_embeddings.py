"""`python sentence_embeddings.py [rows.jsonl]` finds each `anchor`'s `positive` among 1,024."""

import torch
import transformers
from sample_texts import load
from torch.nn import functional

import ipukeras as ik

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder(ik.Model):
    def collate(self, rows):
        options = {"padding": True, "truncation": True, "return_tensors": "pt"}
        sides = ("anchor", "positive")
        return {side: self.processor([row[side] for row in rows], **options) for side in sides}

    def embed(self, batch):
        tokens = self(batch).last_hidden_state * batch["attention_mask"][..., None]
        return functional.normalize(tokens.sum(1))

    def loss(self, data):
        scores = 20 * self.embed(data["anchor"]) @ self.embed(data["positive"]).T
        return functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))

    def train_step(self, data):
        return {"loss": self.minimize(self.loss, data)}


ik.set_random_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = Embedder(transformers.AutoModel.from_pretrained(NAME), processor=tokenizer)
model.compile("adamw", learning_rate=1e-4, micro_batch_size=64)  # rows in the network at a time
model.fit(load("pair", 2048), batch_size=1024, epochs=2, collate_fn=model.collate)
model.save_pretrained("embedder")
