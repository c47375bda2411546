"""Reads the forms that a row of text may have, before any of it is tokenised."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

Messages = list[dict[str, Any]]
FORMS = (
    "text (with label, and perhaps text_pair, for a classifier), prompt and completion, messages, "
    "or audio and text"
)
_COLUMNS = {"text", "prompt", "completion", "messages", "audio", "chosen"}
_READ = {*_COLUMNS, "text_pair", "rejected", "tools", "chat_template_kwargs"}
_MOST_NESTING = 32


def names_text(columns: Collection[Any]) -> bool:
    """Whether rows with these columns are still to be tokenised."""
    return "input_ids" not in columns and any(name in columns for name in _COLUMNS)


def is_conversation(value: Any) -> bool:
    is_list = isinstance(value, list | tuple | np.ndarray) and np.iterable(value) and len(value)
    return bool(is_list) and isinstance(value[0], Mapping) and "role" in value[0]


def is_text(row: Any) -> bool:
    """Whether it is a row of text, or a tuple of one with its target."""
    row = row[0] if isinstance(row, tuple) and row and not is_conversation(row) else row
    return names_text(row) if isinstance(row, Mapping) else is_words(row)


def is_words(value: Any) -> bool:
    return isinstance(value, str) or is_conversation(value)


def is_samples(audio: Any) -> bool:
    return isinstance(audio, list) or hasattr(audio, "__array__")


def is_missing(value: Any) -> bool:
    """A table fills a gap with None, NaN or its own kind of NA."""
    is_nan = isinstance(value, float) and value != value
    return value is None or is_nan or type(value).__name__ == "NAType"


def _bare(value: Any, depth: int = 0) -> Any:
    """Tables turn lists into arrays, and give each dict the keys of all the others."""
    if depth > _MOST_NESTING:
        raise ValueError(f"It is nested more than {_MOST_NESTING} levels deep.")
    if isinstance(value, Mapping):
        return {key: _bare(each, depth + 1) for key, each in value.items() if each is not None}
    is_list = isinstance(value, list | tuple | np.ndarray)
    return [_bare(each, depth + 1) for each in value] if is_list else value


def _messages(value: Any, name: str) -> Messages:
    messages = _bare(value)
    if not (is_conversation(messages) and all(is_conversation([each]) for each in messages)):
        raise ValueError(
            f"Its {name} must be a list such as [{{'role': 'user', 'content': 'Hello'}}], but is "
            f"{value!r:.80}." + " A DataLoader needs collate_fn=list." * isinstance(value, Mapping)
        )
    for message in messages:
        if "content" not in message and message.keys() <= {"role", "name"}:
            raise ValueError(f"Its message of the role {message['role']!r} has no content.")
        message["content"] = _content(message.get("content", ""))
    return messages


def _content(content: Any) -> Any:
    """Some data sets have a list of parts. `ChatTemplate` makes those again if it needs them."""
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, Mapping) and "text" in part for part in content):
        raise ValueError("A message holds more than text. Make such batches with collate_fn.")
    return "".join(part["text"] for part in content)


class Row(NamedTuple):
    """Has one of `text`, `prompt` and `messages`, or `audio` in place of a prompt."""

    text: str | None = None
    text_pair: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: Messages | None = None
    first_turn: int = 0  # of the messages that are learned
    chat_options: Mapping[str, Any] = {}
    audio: Any = None
    others: Mapping[str, Any] = {}  # the columns that are not read here

    @property
    def ends_in_call(self) -> bool:
        """Whether its last answer calls a tool, which only the chat template can put into words."""
        said = [each for each in self.messages or () if each["role"] == "assistant"]
        return bool(said and said[-1].get("tool_calls"))

    def question(self) -> tuple["Row", str | None]:
        """Returns the row without its last answer, and that answer."""
        if self.messages is None:
            return self._replace(completion=None), self.completion
        turns = enumerate(self.messages[self.first_turn :], self.first_turn)
        last = max((at for at, message in turns if message["role"] == "assistant"), default=0)
        if not last:
            return self, None
        return self._replace(messages=self.messages[:last]), self.messages[last]["content"]


def _string(given: Mapping[str, Any], name: str) -> str | None:
    if isinstance(value := given.get(name), str | None):
        return value
    raise ValueError(f"Its {name} must be a string, but is {value!r:.80}.")


def _turns(value: Any, name: str, role: str) -> Messages:
    return [{"role": role, "content": value}] if isinstance(value, str) else _messages(value, name)


def parsed(row: Any) -> Row:
    """A row with several forms, as many published data sets have, is read by its richest."""
    if is_words(row):
        row = {"text" if isinstance(row, str) else "messages": row}
    if not isinstance(row, Mapping):
        raise ValueError(f"It is {row!r:.80}, but a row is a string, or a dict of {FORMS}.")
    given = {name: value for name, value in row.items() if not is_missing(value)}
    if not given.keys().isdisjoint(("image", "images")):
        raise ValueError("It has an image, and only text and sound are read. Pass collate_fn.")
    options = dict(_bare(given.get("chat_template_kwargs", {})))
    tools = given.get("tools", [])
    if tools := json.loads(tools or "[]") if isinstance(tools, str) else _bare(tools):
        options["tools"] = tools
    found = Row(chat_options=options, others={k: v for k, v in row.items() if k not in _READ})
    prompt, completion = given.get("prompt"), given.get("completion")
    if "audio" in given or "input_features" in given:
        words = _string(given, "text" if completion is None else "completion")
        audio = given.get("audio")
        if is_samples(audio) and "sampling_rate" in given:
            audio = {"array": audio, "sampling_rate": given["sampling_rate"]}
        return found._replace(audio=audio, completion=words)
    if "messages" in given and (prompt is None or completion is None):
        messages = _messages(given["messages"], "messages")
        if completion is None or messages[-1]["role"] == "assistant":
            return found._replace(messages=messages)
        prompt = messages
    if prompt is None and completion is not None:
        raise ValueError("It has a completion, but no prompt. Name the column before it prompt.")
    if prompt is not None and (is_conversation(prompt) or is_conversation(completion)):
        before = _turns(prompt, "prompt", "user")
        after = [] if completion is None else _turns(completion, "completion", "assistant")
        return found._replace(messages=before + after, first_turn=len(before))
    if prompt is not None and ("completion" in row or "text" not in given):
        return found._replace(
            prompt=_string(given, "prompt"), completion=_string(given, "completion")
        )
    if "text" in given:
        return found._replace(text=_string(given, "text"), text_pair=_string(given, "text_pair"))
    raise ValueError(f"It has values for {list(given)}, but a row needs {FORMS}.")


def alternatives(row: Any) -> dict[str, Any] | None:
    """Returns a row for each of the two answers, if this one states a preference."""
    if not (isinstance(row, Mapping) and "chosen" in row and "rejected" in row):
        return None
    rest = {name: row[name] for name in ("tools", "chat_template_kwargs") if name in row}

    def with_answer(answer: Any) -> dict[str, Any]:
        if is_conversation(answer) and answer[0]["role"] != "assistant":  # it repeats the prompt
            return rest | {"prompt": list(answer[:-1]), "completion": list(answer[-1:])}
        if is_missing(row.get("prompt")):
            return {"text": answer}
        return rest | {"prompt": row["prompt"], "completion": answer}

    return {name: with_answer(row[name]) for name in ("chosen", "rejected")}


def other_columns(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in _READ}
