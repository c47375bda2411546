"""Defines the pretraining module, which predicts only the hidden tokens, and its accuracies."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric

from ipukeras.applications.bert.data.masking import IGNORED


class _KeepsMasked:
    """Stands in for an encoder's `forward`, and returns only the states at any `positions`.

    Every family names its head differently, but all feed it the encoder's output.
    """

    def __init__(self, encoder: nn.Module) -> None:
        self.encoder = encoder
        self.positions: Tensor | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = type(self.encoder).forward(self.encoder, *args, **kwargs)
        if self.positions is not None:
            hidden = output.last_hidden_state
            index = self.positions.unsqueeze(-1).expand(-1, -1, hidden.shape[-1])
            output.last_hidden_state = hidden.gather(1, index)
        return output


class Pretrainer(nn.Module):
    """Wraps a Transformers masked language model, with or without a next-sentence head.

    Scoring the vocabulary at every position can cost more than the encoder does, and only 15% of
    the positions are asked for. So the head is given those alone.
    """

    def __init__(self, transformer: Any, next_sentence: bool) -> None:
        super().__init__()
        self.transformer = transformer
        self.next_sentence = next_sentence
        # A hook would keep the step from being compiled.
        self._encode = transformer.base_model.forward = _KeepsMasked(transformer.base_model)

    def loss_denominators(self, x: Mapping[str, Tensor], y: None = None) -> dict[str, Tensor]:
        counts = {"masked_token_loss": (x["labels"] != IGNORED).sum()}
        if "next_sentence_label" in x:
            counts["next_sentence_loss"] = (x["next_sentence_label"] != IGNORED).sum()
        return counts

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        masked_positions: Tensor | None = None,
        labels: Tensor | None = None,
        next_sentence_label: Tensor | None = None,
    ) -> dict[str, Any]:
        """`masked_positions` and `labels` are (rows, masks); without the first, masks are tokens.

        With labels, returns the loss's sums and the predicted `tokens`; without, the logits.
        """
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            inputs["token_type_ids"] = token_type_ids
        self._encode.positions = masked_positions
        try:
            output = self.transformer(**inputs)
        finally:
            self._encode.positions = None
        logits = {"token_logits": output[0]}
        if self.next_sentence:
            logits["next_sentence_logits"] = output[1]
        if labels is None:
            return logits
        loss = {"masked_token_loss": _summed_loss(output[0].flatten(0, 1), labels.flatten())}
        result = {"loss": loss, "tokens": output[0].argmax(-1)}
        if next_sentence_label is not None:
            loss["next_sentence_loss"] = _summed_loss(output[1], next_sentence_label)
            result["next_sentence"] = output[1].argmax(-1)
            result["next_sentence_label"] = next_sentence_label.clone()
        return result


def _summed_loss(logits: Tensor, labels: Tensor) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(logits, labels, ignore_index=IGNORED, reduction="sum")


class PretrainingAccuracy(Metric):
    """Computes `masked_token_accuracy` and, where there are pairs, `next_sentence_accuracy`."""

    higher_is_better = True
    tokens: Tensor
    sentences: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("tokens", "sentences"):
            self.add_state(name, default=torch.zeros(2, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, output: Mapping[str, Tensor], labels: Tensor) -> None:
        self.tokens += _right_and_all(output["tokens"], labels).to(self.device)
        if "next_sentence" in output:
            counts = _right_and_all(output["next_sentence"], output["next_sentence_label"])
            self.sentences += counts.to(self.device)

    def compute(self) -> dict[str, Tensor]:
        results = {"masked_token_accuracy": self.tokens[0] / self.tokens[1].clamp(min=1)}
        if self.sentences[1]:
            results["next_sentence_accuracy"] = self.sentences[0] / self.sentences[1]
        return results


def _right_and_all(predicted: Tensor, labels: Tensor) -> Tensor:
    return torch.stack([(predicted == labels).sum(), (labels != IGNORED).sum()])
