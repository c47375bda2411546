"""What `generate` starts from: the prompts in its argument, or those in a batch with answers."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from ipukeras import integrations
from ipukeras.compiler_core import widen
from ipukeras.data import Batch
from ipukeras.data.rows import Zipped, is_indexed
from ipukeras.integrations import Adapter, Prompt
from ipukeras.text import rows
from ipukeras.text.answers import Answer
from ipukeras.text.encoder import IGNORED, Encoder
from ipukeras.text.reading import ORIGIN, naming_row

_NO_QUESTION = (
    "The metrics of generated text need something to ask and its answer. Validate on rows of "
    "prompt and completion, or of messages, or with labels of -100 for the prompt."
)


def inputs_in(x: Any) -> Iterator[Any]:
    x = integrations.in_rows(x)
    if integrations.is_dict_of_splits(x):
        raise ValueError(f"x holds the splits {list(x)}. Pass one of them, such as x['test'].")
    if isinstance(x, DataLoader):
        return (row for batch in x for row in inputs_in(batch))
    values = x.values() if isinstance(x, Mapping) else [x]
    if any(map(rows.is_words, values)) or (isinstance(x, Mapping) and "array" in x):
        return iter([x])
    if isinstance(x, Mapping) or integrations.is_container(x):
        x = Zipped(Batch(x))
    if is_indexed(x):
        return (x[row] for row in range(len(x)))
    if not isinstance(x, Iterable):
        raise TypeError(f"x is {type(x).__name__}, but must be a list of prompts.")
    return iter(x)


def _array(value: Any) -> np.ndarray:
    return widen(value).cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)


def _of_tokens(row: Any, part: Adapter) -> Prompt:
    """Returns the model's input in a row that has been tokenised, without its padding."""
    name = part.module.main_input_name
    row = row if isinstance(row, Mapping) else {name: row}
    if name not in row:
        raise ValueError(f"It has {list(row)}, but needs a prompt, messages, or {name}.")
    if "pixel_values" in row and name != "pixel_values":
        raise ValueError("It has an image beside its text. Call model.module.generate.")
    values = _array(row[name])
    if name != "input_ids":
        mask = {"attention_mask": _array(row["attention_mask"])} if "attention_mask" in row else {}
        return {name: values.astype(np.float32), **mask}
    if values.ndim != 1 or values.dtype.kind not in "iu" or not len(values):
        raise ValueError("A prompt must be text, a conversation, or a list of token ids.")
    return {name: values[_array(row["attention_mask"]) != 0] if "attention_mask" in row else values}


def _preferred(row: Any) -> rows.Row:
    """Reads a row. Of two answers, it takes the chosen one."""
    pair = rows.alternatives(row)
    return rows.parsed(pair["chosen"] if pair else row)


def prompt_of(row: Any, encoder: Encoder | None, part: Adapter) -> tuple[Prompt, bool]:
    """Returns it with whether it was cut. An answer that a row of data holds is left out."""
    is_sound = part.module.main_input_name == "input_features" and not isinstance(row, Mapping)
    row = {"audio": row} if is_sound and np.ndim(row) == 1 else row
    is_sound = isinstance(row, Mapping) and "array" in row
    row = {"audio": row} if is_sound else row
    is_cut = False
    if rows.is_text(row):
        if encoder is None:
            raise ValueError("It is text, so give Model a tokenizer as processor=, or tokenise it.")
        if isinstance(row, Mapping) and "audio" not in row:
            row = {"completion": None, **row}  # so that a prompt goes before a text
        found = _preferred(row)
        ends_in_answer = found.messages is None or found.messages[-1]["role"] == "assistant"
        is_data = isinstance(row, Mapping) and ends_in_answer
        row, is_cut = encoder.prompt(found.question()[0] if is_data else found)
    prompt = _of_tokens(row, part)
    if not part.is_encoder_decoder and (length := len(prompt["input_ids"])) >= part.last_position:
        raise ValueError(
            f"Its prompt is too long: it has {length} tokens, and the model {part.last_position} "
            "positions for the prompt and the answer. Shorten it."
        )
    return prompt, is_cut


def questions_in(batch: Batch, encoder: Encoder, part: Adapter) -> Iterator[tuple[Prompt, Answer]]:
    """Yields each row's prompt and answer. A prompt that fills the positions keeps its end."""
    x = batch.x if isinstance(batch.x, dict) else {part.module.main_input_name: batch.x}
    for origin in x.get(ORIGIN, ()):
        with naming_row(None, origin.row):
            asked = _preferred(origin.row)
            question, answer = asked.question()
            if answer is None:
                raise ValueError(_NO_QUESTION)
            prompt = _of_tokens(encoder.prompt(question).tokens, part)
        if not part.is_encoder_decoder and len(prompt["input_ids"]) >= part.last_position:
            prompt = {"input_ids": prompt["input_ids"][-int(part.last_position // 2) :]}
        yield prompt, encoder.last_answer(asked) if asked.ends_in_call else answer
    for at in range(0 if ORIGIN in x else batch.rows):
        if batch.target is None:
            raise ValueError(_NO_QUESTION)
        labels = _array(batch.target[at])
        row = {name: each[at] for name, each in x.items() if isinstance(each, Tensor | list)}
        said = np.flatnonzero(labels != IGNORED)
        if not part.is_encoder_decoder:
            said = np.split(said, np.flatnonzero(np.diff(said) > 1) + 1)[-1]  # the last turn
            masks = ("input_ids", "attention_mask")
            row = {name: row[name][: said[0] if len(said) else 0] for name in masks if name in row}
            if not _array(row.get("attention_mask", np.ones(len(row["input_ids"])))).any():
                raise ValueError(_NO_QUESTION)
        yield _of_tokens(row, part), labels[said].tolist()
