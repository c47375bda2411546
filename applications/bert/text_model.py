"""Defines the methods of `Bert` that take text, and give rows, labels, tags, answers or words."""

import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ipukeras import integrations
from ipukeras.applications.base import Application
from ipukeras.applications.bert import answering, pretrained, recipes, tagging
from ipukeras.applications.bert.data import sources
from ipukeras.applications.bert.data.batching import RowFormat, TokenRows, padded
from ipukeras.applications.bert.data.classification import TextRows
from ipukeras.applications.bert.data.corpus import Corpus
from ipukeras.applications.bert.data.masking import MaskedRows
from ipukeras.applications.bert.data.squad import Question, Questions
from ipukeras.applications.bert.data.tagged import Sentences, TaggedRows
from ipukeras.applications.bert.data.texts import Text, Texts
from ipukeras.applications.bert.data.tokens import Tokens
from ipukeras.applications.bert.data.windows import QuestionRows
from ipukeras.compiler_core import require_count


class TextModel(Application):
    task: str
    transformer: Any
    _tokenizer: Any = None

    @property
    def tokenizer(self) -> Any:
        """Returns the tokenizer. A model that was given none gets BERT-base's from the hub."""
        if self._tokenizer is None:
            if self.config["tokenizer"]:
                self._tokenizer = pretrained.rebuilt_tokenizer(self.config["tokenizer"])
            else:
                self._adopt(pretrained.load_tokenizer(recipes.DEFAULT_TOKENIZER))
        return self._tokenizer

    def _adopt(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.pad_token_id is None:
            raise ValueError(
                f"The tokenizer is a {type(tokenizer).__name__}; give one with a tokenizer.json "
                "and a padding token."
            )
        if len(tokenizer) > (size := self.transformer.config.vocab_size):
            raise ValueError(
                f"The tokenizer has {len(tokenizer)} tokens but the model only {size}; give the "
                "model's own tokenizer (--tokenizer)."
            )
        self._tokenizer = tokenizer
        self.config["tokenizer"] = integrations.processor_files(tokenizer)

    @functools.cached_property
    def _tokens(self) -> Tokens:
        types = getattr(self.transformer.config, "type_vocab_size", 0)
        return Tokens(self.tokenizer, has_types=types > 1)

    def _require(self, task: str, what: str) -> None:
        if self.task != task:
            raise ValueError(f"{what} is for the task {task}, but this model's is {self.task}.")

    def _prepared(self, data: Any, argument: str = "x") -> Any:
        sources.require_tokenized(data, argument)
        plan = self._state.compiled("using the model").main.planner.requested
        # Each new shape is traced again for a pipeline, and compiled again.
        is_traced = plan.stages > 1 or plan.jit_compile is True
        return data.with_few_widths() if is_traced and isinstance(data, TokenRows) else data

    def _format(self, pad_to_multiple_of: int | None = None) -> RowFormat:
        return RowFormat(self._tokens, self.config["max_length"], pad_to_multiple_of)

    def load_data(
        self,
        source: Any,
        split: str | None = None,
        *,
        labels: Sequence[Any] | None = None,
        pad_to_multiple_of: int | None = None,
        seed: int = 0,
        **reading: Any,
    ) -> TokenRows:
        """Makes a data set for `fit`, `evaluate` and `predict`, batched by length.

        Args:
            source: A file, a folder, what `read` returned, or a list of texts, of (question,
                context) pairs or of documents.
            split: Which of a folder's files to read.
            labels: For a list of texts, the label or the tags of each.
            pad_to_multiple_of: More padding, for fewer shapes, as by default only a pipeline or
                `jit_compile=True` has.
            seed: Fixes pretraining's masks.
            reading: The options of `read`.

        Example:
            model.fit(model.load_data(training), validation_data=model.load_data(held_out))
        """
        if isinstance(source, str | os.PathLike):
            if self.task in recipes.TABLE_TASKS:
                reading.setdefault("like", self.config.get("columns"))
            source = self.read(source, self.task, split, **reading)
        elif reading or split:
            raise ValueError(f"{next(iter(reading), 'split')}= is for files, but none was given.")
        examples = sources.as_examples(source, self.task, labels)
        layout = self._format(pad_to_multiple_of)
        if isinstance(examples, Texts):
            # Classes that we named are in alphabetical order, which says nothing of their numbers.
            by_number = not self.config.get("has_own_classes")
            return TextRows(examples, self.class_names or (), layout, by_number)
        if isinstance(examples, Sentences):
            return TaggedRows(examples, self.class_names or (), layout)
        if isinstance(examples, Corpus):
            return MaskedRows(examples, layout, bool(self.module.next_sentence), seed)
        overlap, usual = self.config["overlap"], min(128, layout.max_length // 3)
        return QuestionRows(examples, layout, usual if overlap is None else overlap)

    read = staticmethod(sources.read)

    def _logits(self, data: TokenRows, batch_size: int) -> list[np.ndarray]:
        """Returns each row's logits. Unlike `predict`, it makes batches of similar lengths."""
        require_count("batch_size", batch_size)
        data = self._prepared(data)
        found: dict[int, np.ndarray] = {}
        order = np.argsort(data.lengths, kind="stable").tolist()
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            batch = data.collate([data[row] for row in rows])
            output = self.predict_on_batch(batch[0] if isinstance(batch, tuple) else batch)
            if isinstance(data, QuestionRows):
                output["logits"] = np.stack([output["start_logits"], output["end_logits"]], 1)
            found.update(zip(rows, output["logits"], strict=True))
        return [found[row] for row in range(len(data))]

    def _unlabelled(self, texts: Any, pad_to_multiple_of: int | None) -> TextRows:
        texts = texts.texts if isinstance(texts, Texts) else texts
        return TextRows(Texts(texts), (), self._format(pad_to_multiple_of))

    def classify(
        self,
        texts: Texts | Sequence[Text],
        batch_size: int = 32,
        *,
        pad_to_multiple_of: int | None = None,
    ) -> list[dict[str, Any]]:
        """Gives each text's likeliest `label`, with its `probability`.

        For "multi-label" it gives the `labels` over one half, with their `probabilities`, and for
        "regression" the `value`.

        Args:
            texts: A list of texts or of pairs, or what `read` returned.
            batch_size: The rows in one step.
            pad_to_multiple_of: More padding, for fewer shapes to compile.

        Example:
            print(model.classify(["Where is my card?"]))
        """
        if self.task not in recipes.TABLE_TASKS:
            self._require("classification", "classify")
        data, classes = self._unlabelled(texts, pad_to_multiple_of), self.class_names or []
        logits = [torch.as_tensor(row).double() for row in self._logits(data, batch_size)]
        if self.task == "regression":
            return [{"value": row.item()} for row in logits]
        if self.task == "classification":
            best = (row.softmax(0).max(0) for row in logits)
            return [{"label": classes[at], "probability": value.item()} for value, at in best]
        chosen = [row.argsort(descending=True)[: int((row > 0).sum())] for row in logits]
        return [
            {
                "labels": [classes[at] for at in places],
                "probabilities": row[places].sigmoid().tolist(),
            }
            for row, places in zip(logits, chosen, strict=True)
        ]

    def tag(
        self,
        sentences: Sentences | Sequence[str | Sequence[str]],
        batch_size: int = 32,
        *,
        pad_to_multiple_of: int | None = None,
    ) -> list[dict[str, Any]]:
        """Gives each sentence's `tokens`, their `tags`, and the `entities`.

        Args:
            sentences: A list of texts or of lists of words, or what `read` returned.
            batch_size: The rows in one step.
            pad_to_multiple_of: More padding, for fewer shapes to compile.

        Example:
            print(Bert("token-classification", tiny, ["O", "B-city"]).tag(["I live in Oslo."]))
        """
        self._require("token-classification", "tag")
        words = sentences.words if isinstance(sentences, Sentences) else sentences
        examples = sources.as_examples(words, self.task)
        data: Any = self.load_data(examples, pad_to_multiple_of=pad_to_multiple_of)
        found = tagging.tags_of(data, self._logits(data, batch_size), self.class_names or ())
        return [
            {
                "tokens": tokens,
                "tags": tags,
                "entities": [
                    {"text": " ".join(tokens[start:end]), "type": kind, "start": start, "end": end}
                    for kind, start, end in tagging.entities(tags)
                ],
            }
            for tokens, tags in zip(data.sentences.words, found, strict=True)
        ]

    def answer(
        self,
        questions: Questions | Sequence[Question | tuple[str, str]],
        batch_size: int = 16,
        *,
        pad_to_multiple_of: int | None = None,
    ) -> list[dict[str, Any]]:
        """Gives each question's `answer`, its `start` and `end` in characters, and its `score`.

        The score is the best span's logits less those of [CLS]. An answer can be empty if
        `null_threshold` was set, the model was trained on such answers, or the file says SQuAD 2.0.

        Args:
            questions: A list of (question, context) pairs, or what `read` returned.
            batch_size: The rows in one step.
            pad_to_multiple_of: More padding, for fewer shapes to compile.

        Example:
            print(Bert("question-answering", tiny).answer([("Where?", "I live in Oslo.")]))
        """
        self._require("question-answering", "answer")
        examples = sources.as_examples(questions, self.task)
        data: Any = self.load_data(examples, pad_to_multiple_of=pad_to_multiple_of)
        return self._answers(data, self._logits(data, batch_size))

    def _answers(self, data: QuestionRows, logits: Iterable[Any]) -> list[dict[str, Any]]:
        """Chooses the answers, given each row's logits of starts and of ends."""
        longest = self.config["max_answer_length"]
        spans = [
            answering.best_span(data, row, starts, ends, longest)
            for row, (starts, ends) in enumerate(logits)
        ]
        answers = answering.choose_answers(data, spans, self.config)
        return [answers[index] for index in range(len(data.questions))]

    def fill_masks(
        self,
        texts: Texts | Sequence[Text],
        batch_size: int = 32,
        *,
        pad_to_multiple_of: int | None = None,
    ) -> list[list[str]]:
        """Gives the likeliest token in place of each mask token of each text.

        Args:
            texts: A list of texts.
            batch_size: The rows in one step.
            pad_to_multiple_of: More padding, for fewer shapes to compile.

        Example:
            print(Bert("pretraining", tiny).fill_masks(["I live in [MASK]."]))
        """
        self._require("pretraining", "fill_masks")
        require_count("batch_size", batch_size)
        data = self._prepared(self._unlabelled(texts, pad_to_multiple_of))
        results = []
        for start in range(0, len(data), batch_size):
            rows = [data[row] for row in range(start, min(start + batch_size, len(data)))]
            masks = [np.flatnonzero(row["input_ids"] == self._tokens.mask_id) for row in rows]
            positions = padded(masks, max(1, *map(len, masks)), 0)
            output = self.predict_on_batch(data.collate(rows) | {"masked_positions": positions})
            for ids, mask in zip(output["token_logits"].argmax(-1).tolist(), masks, strict=True):
                results.append([self.tokenizer.decode([i]).strip() for i in ids[: len(mask)]])
        return results
