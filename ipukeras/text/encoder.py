"""Tokenises one row of text, as the model's kind needs it."""

import functools
import math
import os
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np

from ipukeras import integrations
from ipukeras.compiler_core import warn
from ipukeras.data.categories import LABELS
from ipukeras.text import rows
from ipukeras.text.rows import Row

IGNORED = -100
Tokens = dict[str, Any]


class Reader(NamedTuple):
    """What the module is to a row of text."""

    generates: bool | None  # None: the module is the user's own, so the row's form decides
    is_encoder_decoder: bool
    fills_masks: bool
    learns_bare_text: bool  # as a language model, where the row has no label
    needs_shifted_labels: bool  # since neither the module nor its loss will shift them
    most_tokens: float
    most_labels: float
    start_id: int | None  # that the decoder puts before the labels by itself
    is_multilingual: bool
    columns: Container[str] | None  # that it takes besides the text; None for all


class Encoded(NamedTuple):
    tokens: Tokens
    is_cut: bool


def _array(ids: Any) -> np.ndarray:
    return np.asarray(ids, np.int32)


class Encoder:
    def __init__(self, processor: Any, reader: Reader) -> None:
        self.processor, self.reader = processor, reader
        self.tokenizer = integrations.tokenizer_of(processor)
        self._warnings: set[str] = set()

    @property
    def most_tokens(self) -> float:
        return min(self.reader.most_tokens, self.tokenizer.model_max_length)

    def encode(self, given: Any, has_target: bool, needs_labels: bool) -> Encoded:
        """`has_target` says that the row's label is given apart from it."""
        if pair := rows.alternatives(given):
            if needs_labels and self.reader.columns is not None:
                raise ValueError("Rows of chosen and rejected need a train_step of your own.")
            both = {name: self.encode(row, False, needs_labels) for name, row in pair.items()}
            tokens = {name: each.tokens for name, each in both.items()}
            is_cut = any(each.is_cut for each in both.values())
            return Encoded(tokens | self._kept(rows.other_columns(given)), is_cut)
        row, reader = rows.parsed(given), self.reader
        labels = {name: row.others[name] for name in LABELS if name in row.others}
        is_labelled = has_target or bool(labels)
        if needs_labels and reader.fills_masks:
            raise ValueError(
                "The model fills masks, and rows of text have none. Tokenise them, and pass "
                "collate_fn=transformers.DataCollatorForLanguageModeling(tokenizer)."
            )
        if reader.is_encoder_decoder:
            found = self._for_encoder_decoder(row, needs_labels)
        elif row.audio is not None or "input_features" in row.others:
            raise ValueError("Only models like Whisper take audio. For others, pass collate_fn.")
        elif reader.generates or (reader.generates is None and self._is_taught(row, is_labelled)):
            found = self._for_decoder(row, needs_labels)
        else:
            if needs_labels and not is_labelled and reader.columns is not None:
                raise ValueError(
                    f"It has no label, only {list(row.others) or 'text'}. A classifier learns from "
                    "rows of text and label. For a language model, use AutoModelForCausalLM."
                )
            if needs_labels and any(map(rows.is_missing, labels.values())):
                raise ValueError("Its label is missing. Fill it in, or drop the row.")
            found = self._for_classifier(row)
            for name, label in labels.items() if needs_labels else ():
                found.tokens[name] = self.label(label)
        if reader.columns is None and "labels" in found.tokens and "label" in labels:
            found.tokens.setdefault("label", labels["label"])  # such as KTO's, for one's own step
        return Encoded(self._kept(row.others) | found.tokens, found.is_cut)

    def label(self, given: Any) -> Any:
        """Returns it in the type from which a pretrained classifier infers its task."""
        if self.reader.generates is not False or isinstance(given, Mapping | tuple):
            return given
        if np.ndim(given) == 1 and len(given) > 1:  # several of yes or no
            return np.asarray(given, np.float32)
        return int(given) if isinstance(given, bool | np.bool_) else given

    def _is_taught(self, row: Row, is_labelled: bool) -> bool:
        return not is_labelled and (row.text is None or self.reader.learns_bare_text)

    def _kept(self, others: Mapping[str, Any]) -> Tokens:
        taken = self.reader.columns
        return {
            name: value
            for name, value in others.items()
            if name not in LABELS and (taken is None or name in taken)
        }

    @functools.cached_property
    def _chat(self) -> integrations.ChatTemplate:
        return integrations.ChatTemplate(self.tokenizer)

    @functools.cached_property
    def start_of_answer(self) -> int | None:
        """The token after which the chat template puts an answer, if not at the turn's start."""
        return self._chat.start_of_answer if self.tokenizer.chat_template else None

    def last_answer(self, row: Row) -> list[int]:
        """Returns the tokens that a conversation's last answer teaches."""
        assert row.messages is not None
        turn = len(row.question()[0].messages or ())
        ids, are_learned = self._chat.tokens(row.messages[: turn + 1], row.chat_options, turn)
        return ids[are_learned].tolist()

    def _within(self, most: float, **texts: Any) -> Encoded:
        """The tokenizer cuts a text itself, since it keeps its special tokens."""
        found = self.tokenizer(**texts, verbose=False)
        if is_cut := len(found["input_ids"]) > most:
            found = self.tokenizer(**texts, truncation=True, max_length=int(most))
        if not found["input_ids"]:
            raise ValueError("It has no tokens, as its text is empty. Drop the row.")
        tokens = {"attention_mask": [1] * len(found["input_ids"]), **found}
        return Encoded({name: _array(each) for name, each in tokens.items()}, is_cut)

    def _cut(self, ids: Any) -> np.ndarray:
        most = int(min(self.most_tokens, len(ids)))
        is_left = self.tokenizer.truncation_side == "left"
        return _array(ids[len(ids) - most :] if is_left else ids[:most])

    def _from_ids(self, ids: Any) -> Encoded:
        kept = self._cut(ids)
        tokens = {"input_ids": kept, "attention_mask": np.ones(len(kept), np.int8)}
        return Encoded(tokens, len(kept) < len(ids))

    def _for_classifier(self, row: Row) -> Encoded:
        if row.messages is not None:
            return self._from_ids(self._chat.tokens(row.messages, row.chat_options)[0])
        text = row.text if row.prompt is None else row.prompt + (row.completion or "")
        found = self._within(self.most_tokens, text=text, text_pair=row.text_pair)
        if self.reader.columns is not None and "token_type_ids" not in self.reader.columns:
            found.tokens.pop("token_type_ids", None)
        return found

    def _open_ids(self, text: str) -> list[int]:
        """Returns the tokens without an end token, if it is the tokenizer that has added one."""
        tokenizer = self.tokenizer
        ids = tokenizer(text, verbose=False)["input_ids"]
        is_added = ids[-1:] == [tokenizer.eos_token_id] and not text.endswith(tokenizer.eos_token)
        is_start = len(ids) == 1 and tokenizer.bos_token_id == tokenizer.eos_token_id
        return ids[:-1] if is_added and not is_start else ids

    def _closed(self, ids: list[int], least: int = 0) -> list[int]:
        end = self.tokenizer.eos_token_id
        return ids if end is None or ids[least:][-1:] == [end] else [*ids, end]

    def _for_decoder(self, row: Row, needs_labels: bool) -> Encoded:
        if not needs_labels and row.question()[1] is None:
            return self._from_ids(self._decoder_prompt(row))
        if row.messages is not None:
            ids, are_learned = self._chat.tokens(row.messages, row.chat_options, row.first_turn)
        elif row.text is not None:
            ids = _array(self._closed(self._open_ids(row.text)))
            are_learned = np.full(len(ids), bool(row.text))
        else:
            prompt = row.prompt or ""
            # Tokens may merge across the seam, so the completion begins where the two differ.
            whole = self._open_ids(prompt + (row.completion or ""))
            asked = self._open_ids(prompt)
            if (start := integrations.shared_length(asked, whole)) < len(asked):
                self._warn_once(
                    "A prompt's last token merges with its completion, so generate will ask in "
                    "other tokens than were learned. Move the space to the start of the completion."
                )
            ids = _array(self._closed(whole, start))
            are_learned = (np.arange(len(ids)) >= start) & (row.completion is not None)
        found = self._from_ids(ids)
        if not needs_labels:
            return found
        labels = self._cut(np.where(are_learned, ids, IGNORED))
        if (labels[1:] == IGNORED).all():  # nothing comes before the first token to predict it
            raise self._nothing_to_learn(row, len(ids) if are_learned[1:].any() else None)
        if self.reader.needs_shifted_labels:
            labels = _array([*labels[1:], IGNORED])
        return Encoded(found.tokens | {"labels": labels}, found.is_cut)

    def _nothing_to_learn(self, row: Row, length: int | None = None) -> ValueError:
        way = "Mend or drop the row."
        if length is not None:
            cause = f"it is too long, at {length} tokens, and its answer lies beyond the "
            cause += f"{self.most_tokens} that are kept"
            way = "Shorten or drop it, or set tokenizer.truncation_side = 'left'."
        elif row.messages is not None:
            roles = list(dict.fromkeys(each["role"] for each in row.messages[row.first_turn :]))
            cause = f"no message has the role 'assistant', only {roles}"
        elif row.text is None:
            cause = f"it has no completion, only {['prompt', *row.others]}"
            cause = cause if row.prompt is not None else "its audio has no text"
        elif self.reader.is_encoder_decoder:
            cause, way = "it has only text", "An encoder-decoder model needs prompt and completion."
        else:
            cause = "its text is empty"
        return ValueError(f"It has nothing to learn: {cause}. {way}")

    def _for_encoder_decoder(self, row: Row, needs_labels: bool) -> Encoded:
        question, answer = row.question()
        found = self.prompt(question)
        if answer is None:
            if needs_labels:
                raise self._nothing_to_learn(row)
            return found
        if row.ends_in_call:
            raise ValueError("Its answer calls a tool. Give this model the call as a completion.")
        most = min(self.reader.most_labels, self.tokenizer.model_max_length)
        target = self._within(most, text_target=answer)
        ids = target.tokens["input_ids"].tolist()
        if "input_features" in found.tokens:
            ids = self._transcript(ids, needs_labels)
        ids = (
            ids if self.tokenizer.eos_token_id in ids else self._closed(ids)
        )  # mBART's is not last
        labels = _array(ids[: int(min(most, len(ids)))])
        return Encoded(found.tokens | {"labels": labels}, found.is_cut or target.is_cut)

    def _transcript(self, ids: list[int], is_learned: bool) -> list[int]:
        if is_learned and self.reader.is_multilingual and not self.tokenizer.language:
            self._warn_once(
                "The processor has no language, so the labels lack the tokens with which generate "
                "begins. Load it with language= and task=."
            )
        return ids[1:] if ids[0] == self.reader.start_id else ids

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warn(message)

    def _decoder_prompt(self, row: Row) -> list[int]:
        if row.messages is not None:
            return self._chat.prompt(row.messages, row.chat_options)
        ids = self._open_ids(row.prompt or row.text or "")
        if not ids and self.tokenizer.bos_token_id is None:
            raise ValueError("Its prompt is empty, so there is nothing to go on from.")
        return ids or [self.tokenizer.bos_token_id]

    def prompt(self, row: Row) -> Encoded:
        """Returns what `generate` starts from. A decoder's is never cut."""
        if not self.reader.is_encoder_decoder:
            return Encoded({"input_ids": _array(self._decoder_prompt(row))}, False)
        if "input_features" in row.others:
            return Encoded({"input_features": np.asarray(row.others["input_features"])}, False)
        if row.audio is not None:
            return self._sound(row.audio)
        if row.messages is not None:
            return self._from_ids(self._chat.prompt(row.messages, row.chat_options))
        found = self._within(self.most_tokens, text=row.prompt or row.text or "")
        found.tokens.pop("token_type_ids", None)
        return found

    def _sound(self, audio: Any) -> Encoded:
        extractor = getattr(self.processor, "feature_extractor", None)
        if extractor is None or extractor.model_input_names[0] != "input_features":
            raise ValueError("Audio needs a processor like Whisper's, as AutoProcessor gives.")
        if isinstance(audio, str | os.PathLike) or (
            isinstance(audio, Mapping) and "array" not in audio
        ):
            raise ValueError("Its audio must be decoded: {'array': samples, 'sampling_rate': ...}.")
        is_bare = rows.is_samples(audio)
        rate = extractor.sampling_rate if is_bare else audio["sampling_rate"]
        samples = np.asarray(audio if is_bare else audio["array"], np.float32).squeeze()
        if samples.ndim != 1 or rate != extractor.sampling_rate:
            raise ValueError(
                f"Its audio has the shape {samples.shape} at {rate} Hz, but the model takes one "
                f"channel at {extractor.sampling_rate} Hz. Mix it down, or resample it."
            )
        features = extractor(samples, sampling_rate=rate)["input_features"][0]
        is_cut = len(samples) > getattr(extractor, "n_samples", math.inf)
        return Encoded({"input_features": np.asarray(features, np.float32)}, is_cut)
