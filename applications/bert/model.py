"""Defines `Bert`, a BERT-family encoder with a task's head, tokenizer, loss and scores."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

import ipukeras as ik
from ipukeras import integrations
from ipukeras.applications.bert import pretrained, recipes, tagging
from ipukeras.applications.bert.answering import SpanLoss, SquadScores
from ipukeras.applications.bert.data.classification import TextRows
from ipukeras.applications.bert.data.windows import QuestionRows
from ipukeras.applications.bert.pretraining import Pretrainer, PretrainingAccuracy
from ipukeras.applications.bert.text_model import TextModel
from ipukeras.applications.common.transformers_models import quiet, stored_config
from ipukeras.applications.common.weights import PathOrHubId
from ipukeras.compiler_core import disk, require_count
from ipukeras.engine.launch import on_rank_zero
from ipukeras.saving.pretrained import save_folder

CONFIG_VERSION = 1
_SHORTEST_ROW = 8


class StandardisedError:
    """Computes the mean squared error, in units of the targets' spread."""

    def __init__(self, scale: float) -> None:
        self.scale = scale

    def __call__(self, output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return ((output.flatten() - target.flatten()) / self.scale).square().mean()


class Bert(TextModel):
    """A BERT-family model with a task's head, tokenizer, loss and scores, already compiled.

    Args:
        task: "classification", "multi-label", "regression", "token-classification",
            "question-answering" or "pretraining".
        weights: A hub id, a `save_pretrained` folder, a weights file in one, or a file from `save`,
            of any task. None starts from random weights.
        classes: A count, or the names. Other classes than those of `weights` replace the head
            alone.
        max_length: The most tokens in a row.
        overlap: The tokens that a context's neighbouring windows share.
        tokenizer: A tokenizer, its folder or its hub id, if not that of `weights`.
        architecture: For random weights, a Transformers configuration or where to find one;
            BERT-base by default.

    Example:
        tiny = "google/bert_uncased_L-2_H-128_A-2"
        model = Bert("classification", tiny, Bert.read("train.csv").classes)
    """

    name = "bert"

    def __init__(
        self,
        task: str = "classification",
        weights: PathOrHubId | None = None,
        classes: int | Sequence[Any] | None = None,
        *,
        max_length: int | None = None,
        overlap: int | None = None,
        tokenizer: Any = None,
        architecture: Any = None,
    ) -> None:
        if task not in recipes.TASKS:
            raise ValueError(f"task={task!r} is unknown; choose {', '.join(recipes.TASKS)}.")
        if classes is not None and task not in recipes.TASKS_WITH_CLASSES:
            raise ValueError(f"classes= is for classification, but task={task!r}; leave it out.")
        if weights is not None and architecture is not None:
            raise ValueError("weights= brings its own architecture; give only one of the two.")
        transformer, tokenizer, self.new_weights, earlier = pretrained.load(
            task, weights, classes, tokenizer, architecture
        )
        usual = min(recipes.RECIPES[task].max_length, pretrained.longest_row(transformer))
        config = {
            "version": CONFIG_VERSION,
            "task": task,
            "architecture": stored_config(transformer.config),
            "tokenizer": None,
            "max_length": earlier.get("max_length", usual),
            "overlap": earlier.get("overlap"),
            "max_answer_length": earlier.get("max_answer_length", 30),
            "null_threshold": earlier.get("null_threshold"),
            "no_answer": earlier.get("no_answer", False),
            "has_own_classes": earlier.get("has_own_classes", False),
            "columns": earlier.get("columns"),
            "target_scale": earlier.get("target_scale", 1.0),
            "new_head": task in (*recipes.TASKS_WITH_CLASSES, "regression")
            and pretrained.has_new_head(transformer, self.new_weights),
        }
        self._assemble(transformer, config)
        self.configure(max_length=max_length, overlap=overlap)
        if tokenizer is not None:
            self._adopt(tokenizer)

    def _assemble(self, transformer: Any, config: dict[str, Any]) -> None:
        self.transformer = transformer
        self.task: str = config["task"]
        module = transformer
        if self.task == "pretraining":
            family = transformer.config.model_type
            module = Pretrainer(transformer, family in pretrained.NEXT_SENTENCE_FAMILIES)
        # All flags agree, so that `fit` trains every layer and `module(x)` is repeatable.
        super().__init__(module.eval(), config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if config["version"] > CONFIG_VERSION:
            raise ValueError("This BERT model was saved by a later release; upgrade ipukeras.")
        shape = pretrained.rebuilt_config(config["architecture"])
        model = cls.__new__(cls)
        model.new_weights = []
        model._assemble(pretrained.new_transformer(config["task"], shape), dict(config))
        return model

    def configure(
        self,
        *,
        max_length: int | None = None,
        overlap: int | None = None,
        max_answer_length: int | None = None,
        null_threshold: float | None = None,
    ) -> None:
        """Changes how data loaded from now on is cut, and how answers are chosen.

        Args:
            max_length: The most tokens in a row.
            overlap: The tokens that a context's neighbouring windows share.
            max_answer_length: The most tokens in an answer.
            null_threshold: The answer is empty where [CLS] outscores the best span by more. Until
                it is set, it is 0 for a model that has learned to give none, or a SQuAD 2.0 file.

        Example:
            model.configure(max_length=64)
        """
        given = {
            "overlap": overlap,
            "max_answer_length": max_answer_length,
            "null_threshold": null_threshold,
        }
        changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        if changes:
            self._require("question-answering", next(iter(changes)))
        if max_length is not None:
            changes["max_length"] = max_length
        config = self.config | changes
        longest = pretrained.longest_row(self.transformer)
        require_count("max_length", config["max_length"], _SHORTEST_ROW)
        if config["max_length"] > longest:
            raise ValueError(f"max_length={config['max_length']} is over this model's {longest}.")
        require_count("overlap", config["overlap"] or 0, least=0)
        require_count("max_answer_length", config["max_answer_length"])
        if math.isnan(config["null_threshold"] or 0):
            raise ValueError("null_threshold is NaN; give a number, such as 0.")
        self.config.update(changes)

    @property  # type: ignore[misc]
    def class_names(self) -> list[str] | None:
        """Lists the class names in the order of the logits, or is None for a task without any."""
        names = self.transformer.config.id2label
        has_classes = self.task in recipes.TASKS_WITH_CLASSES
        return [names[i] for i in range(len(names))] if has_classes else None

    def compile_defaults(self) -> dict[str, Any]:
        scoring: dict[str, dict[str, Any]] = {
            "classification": {"loss": "crossentropy", "metrics": ["accuracy"]},
            "multi-label": {
                "loss": "binary_crossentropy",
                "metrics": ["f1_score", "precision", "recall"],
            },
            "regression": {
                "loss": StandardisedError(self.config.get("target_scale", 1.0)),
                "metrics": ["rmse", "mae", "r2_score"],
            },
            "token-classification": {
                "loss": "crossentropy",
                "metrics": [tagging.EntityScores(self.class_names or ())],
                "class_axis": -1,
            },
            "question-answering": {"loss": SpanLoss(), "metrics": [SquadScores(self.config)]},
            "pretraining": {"loss": None, "metrics": [PretrainingAccuracy()]},
        }
        # Without warm-up and decay, the peak rate would be too high.
        rate = self._peak_rate() / 2
        return {
            "optimizer": self._optimizer_for,
            **scoring[self.task],
            "learning_rate": rate,
            "clip_norm": 1.0,
        }

    def compile(
        self, *args: Any, layers_per_ipu: int | Sequence[int] | None = None, **options: Any
    ) -> None:
        """Calls `Model.compile` with the task's defaults. Stages may be given as layer counts."""
        if layers_per_ipu is not None:
            if options.get("pipeline") is not None:
                raise ValueError("layers_per_ipu and pipeline both set the stages; give only one.")
            layers = pretrained.encoder_layers(
                self.module, self.transformer.config.num_hidden_layers
            )
            options["pipeline"] = recipes.stage_starts(layers, layers_per_ipu) or None
        super().compile(*args, **options)

    def _peak_rate(self) -> float:
        """Returns a rate that rises, for narrow encoders, above the 3e-5 to 5e-5 of BERT-base."""
        if self.task == "pretraining":
            return 1e-3  # LAMB moves each tensor by this fraction of its norm, whatever the width.
        return min(5e-4, 3.75e-5 * (768 / self.transformer.config.hidden_size) ** 2)

    def _optimizer_for(self, parameters: Sequence[torch.Tensor]) -> torch.optim.Optimizer:
        head = []
        if self.config["new_head"]:
            head = list(pretrained.last_linear(self.transformer).parameters())
        body = [p for p in parameters if not any(p is other for other in head)]
        rate = self._peak_rate() / 2
        head_rate = rate * recipes.NEW_HEAD_RATE_FACTOR * self.config.get("target_scale", 1.0)
        groups: list[dict[str, Any]] = [
            *ik.optimizers.decay_groups(body, recipes.WEIGHT_DECAY),
            {"params": head, "lr": head_rate, "weight_decay": 0.0},
        ]
        adamw = functools.partial(torch.optim.AdamW, fused=True)
        kind: Any = ik.optimizers.LAMB if self.task == "pretraining" else adamw
        made = kind([g for g in groups if g["params"]], lr=rate, weight_decay=recipes.WEIGHT_DECAY)
        return ik.optimizers.led_by_first_group(made)

    def fit_targets(self, data: TextRows) -> None:
        """Gives a new regression head the mean and the spread of the targets, and compiles anew.

        Call it before training, which then goes alike whatever the targets' unit.

        Args:
            data: The training data, from `load_data`.

        Example:
            prices = Bert("regression", tiny)
            prices.fit_targets(prices.load_data(["a hut", "a castle"], labels=[9e3, 2e6]))
        """
        self._require("regression", "fit_targets")
        if self.config["new_head"] and self.config["target_scale"] == 1:
            head, targets = pretrained.last_linear(self.transformer), np.array(data.labels)
            self.config["target_scale"] = scale = float(targets.std()) or 1.0
            with torch.no_grad():
                head.weight.mul_(scale)
                head.bias.fill_(targets.mean())
        self.compile()

    def schedule(self, updates: int, peak: float | None = None) -> Any:
        """Makes the command's `learning_rate`: a linear warm-up, then a linear decay.

        Args:
            updates: The length of the run.
            peak: The highest rate; by default it follows the encoder's width.

        Example:
            model.compile(learning_rate=model.schedule(updates=600))
        """
        peak = self._peak_rate() if peak is None else peak
        return ik.schedules.LinearDecay(peak, warmup_steps=recipes.WARMUP_FRACTION).over(updates)

    def fit(self, x: Any = None, *args: Any, **options: Any) -> Any:
        """Calls `Model.fit`, and remembers a table's columns and whether answers may be empty."""
        if (validation := options.get("validation_data")) is not None:
            options["validation_data"] = self._prepared(validation, "validation_data")
        if isinstance(x, QuestionRows) and x.labelled:
            has_none = any(question.answers == () for question in x.questions)
            self.config["no_answer"] = x.no_answer or has_none
        if isinstance(x, TextRows) and x.texts.columns:
            self.config["columns"] = (self.config.get("columns") or {}) | x.texts.columns
        return super().fit(self._prepared(x), *args, **options)

    def evaluate(self, x: Any = None, *args: Any, **options: Any) -> Any:
        return super().evaluate(self._prepared(x), *args, **options)

    def predict(self, x: Any, *args: Any, **options: Any) -> Any:
        """Returns logits. `classify`, `answer` and `fill_masks` give readable results for text."""
        return super().predict(self._prepared(x), *args, **options)

    def export(self, path: Any, x: Any = None) -> None:
        """Calls `Model.export`. The file takes the tokenizer's outputs, of any length."""
        if x is None:
            ids = self._tokens.ordinary_ids
            x = self._format().stack([self._tokens.row(ids[:3]), self._tokens.row(ids[:2])])
        super().export(path, x)

    @on_rank_zero
    def save_pretrained(self, folder: str | os.PathLike[str], *, merge: bool = False) -> None:
        """Writes the weights, configuration and tokenizer for `from_pretrained` to read."""
        folder = disk.as_path("folder", folder)
        if folder.is_file():
            raise NotADirectoryError(f"{folder} is a file; save_pretrained needs a folder.")

        def write(aside: str) -> None:
            with quiet(), disk.naming(folder / "model.safetensors"):
                self.tokenizer.save_pretrained(aside)
                integrations.write_model(self.transformer, aside, [], {}, merge)

        save_folder(self._state, folder, write)
