"""Applies a tokenizer's chat template, and finds the assistant's turns in the result."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ipukeras.compiler_core import log

Messages = list[dict[str, Any]]
_PLACEHOLDER = "\x00assistant's words\x00"
_EXAMPLE: Messages = [
    {"role": "user", "content": "a"},
    {"role": "assistant", "content": "b"},
    {"role": "user", "content": "c"},
]
_REASONING = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "d")


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns how many items both begin with."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def _in_parts(messages: Messages) -> Messages:
    return [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]


class ChatTemplate:
    """In each method, `options` such as `tools` go to the template."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise ValueError(
                "The tokenizer has no chat template. Set tokenizer.chat_template, use the "
                "tokenizer of an instruction-tuned model, or give prompt and completion as text."
            )
        self._tokenizer, self._special = tokenizer, set(tokenizer.added_tokens_decoder)

    @functools.cached_property
    def _needs_parts(self) -> bool:
        """Whether it shows a message only if the content is a list, as some for images do."""
        asked = [{"role": "user", "content": _PLACEHOLDER}]
        for messages in (asked, _in_parts(asked)):
            with log.tolerating("the chat template does not take this form of content"):
                if _PLACEHOLDER in self._tokenizer.apply_chat_template(messages, tokenize=False):
                    return messages is not asked
        return False

    def _formed(self, messages: Messages) -> Messages:
        return _in_parts(messages) if self._needs_parts else messages

    def _text(self, messages: Messages, **options: Any) -> str:
        given = self._formed(messages)
        return self._tokenizer.apply_chat_template(given, tokenize=False, **options)

    def prompt(self, messages: Messages, options: Mapping[str, Any]) -> list[int]:
        """Returns the tokens after which the assistant speaks, or goes on speaking."""
        has_begun = messages[-1]["role"] == "assistant"
        mode = "continue_final_message" if has_begun else "add_generation_prompt"
        text = self._text(messages, **{**options, mode: True})
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def tokens(
        self, messages: Messages, options: Mapping[str, Any], first_turn: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids, and which are in the assistant's turns from that message on."""
        text = self._text(messages, **options)
        found = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        if "offset_mapping" not in found:
            raise ValueError(
                f"A {type(self._tokenizer).__name__} cannot tell where its tokens lie in a "
                "conversation. Use a tokenizer with a tokenizer.json."
            )
        ids, offsets = found["input_ids"], found["offset_mapping"]
        ends, are_said = np.array([end for _, end in offsets]), np.zeros(len(ids), bool)

        def first_word(places: range) -> int | None:
            return next((at for at in places if text[slice(*offsets[at])].strip()), None)

        for span in self._spans(text, messages, options, first_turn):
            start, stop = ends.searchsorted(span, "right")
            # A template may count the token that ends a turn as a part of what follows.
            last, after = first_word(range(start, stop)[::-1]), first_word(range(stop, len(ids)))
            is_closed = last is not None and ids[last] in self._special
            if not is_closed and after is not None and ids[after] in self._special:
                stop = after + 1
            are_said[start:stop] = True
            # Or it may leave that token to a message which has not come.
            if not is_closed and after is None and (end := self.end_of_turn) is not None:
                return np.array([*ids, end]), np.append(are_said, True)
        return np.array(ids), are_said

    def _spans(
        self, text: str, messages: Messages, options: Mapping[str, Any], first_turn: int
    ) -> Sequence[tuple[int, int]]:
        said = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        turns = [at for at in said if at >= first_turn]
        if not (turns and (marked := self._marked(messages, options))):
            known = self._inner_spans(text, messages, options, turns) if len(turns) > 2 else {}
            return [known.get(at) or self._span(text, messages, options, at) for at in turns]
        skipped = 0 if said == turns else self._span(text, messages, options, turns[0])[0]
        return [(start, stop) for start, stop in marked if stop > skipped]

    def _inner_spans(
        self, text: str, messages: Messages, options: Mapping[str, Any], turns: list[int]
    ) -> dict[int, tuple[int, int]]:
        """Finds at once the turns that are framed as the first is. `_span` would be quadratic."""
        blanks = {at: {**messages[at], "content": _PLACEHOLDER} for at in turns}
        blanked = [blanks.get(at, message) for at, message in enumerate(messages)]
        opening, *gaps = self._text(blanked, **options).split(_PLACEHOLDER)
        places, end = {}, len(opening)
        for at, gap in zip(turns, gaps, strict=False):
            words = messages[at]["content"]
            words = words if text.startswith(words + gap, end) else words.strip()
            if not text.startswith(words + gap, end) or messages[at].keys() != {"role", "content"}:
                return {}
            places[at], end = (end, end + len(words)), end + len(words + gap)
        if len(gaps) != len(turns) or end != len(text) or not text.startswith(opening):
            return {}
        (start, stop), first = self._span(text, messages, options, turns[0]), places[turns[0]]
        head, tail = text[start : first[0]], text[first[1] : stop]
        return {
            at: (begins - len(head), ends + len(tail))
            for at, (begins, ends) in list(places.items())[:-1]
            if text.endswith(head, 0, begins) and text.startswith(tail, ends)
        }

    def _marked(self, messages: Messages, options: Mapping[str, Any]) -> Sequence[tuple[int, int]]:
        """Returns the spans that the template itself marks with `{% generation %}`."""
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self._tokenizer.get_chat_template(tools=options.get("tools"))
        if "endgeneration" not in template:
            return ()
        options = {**self._tokenizer.special_tokens_map, **options}
        return render_jinja_template(
            [self._formed(messages)],
            chat_template=template,
            return_assistant_tokens_mask=True,
            **options,
        )[1][0]

    def _span(
        self, text: str, messages: Messages, options: Mapping[str, Any], turn: int
    ) -> tuple[int, int]:
        """A turn is what it adds to its prompt, if later turns leave both as they are."""

        def render(some: Messages, **more: bool) -> str:
            return self._text(some, **{**options, **more})

        before, after = messages[:turn], messages[turn + 1 :]
        prompt = render(before, add_generation_prompt=True) if before else ""
        so_far = render(messages[: turn + 1]) if after else text
        so_far = so_far.removesuffix(self._constant_prompt)
        has_prompt = bool(prompt) and text.startswith(prompt)
        if has_prompt and text.startswith(so_far):
            return len(prompt), len(so_far)
        # Some templates drop earlier reasoning, or close a conversation. So see what surrounds it.
        marked = [*before, {"role": "assistant", "content": _PLACEHOLDER}]
        opening, is_shown, rest = render(marked + after).partition(_PLACEHOLDER)
        if not is_shown:
            raise ValueError(
                "The chat template does not show what the assistant says. Mark that in it with "
                "{% generation %} and {% endgeneration %}."
            )
        following = rest[shared_length(rest, render(marked).partition(_PLACEHOLDER)[2]) :]
        start = len(prompt) if has_prompt else shared_length(text, opening)
        stop = len(text) - shared_length(text[::-1], following[::-1])
        if after and after[0]["role"] == "tool":  # whose result may be set within this turn
            blanked = [*messages[: turn + 1], {**after[0], "content": _PLACEHOLDER}, *after[1:]]
            stop = min(stop, shared_length(text, render(blanked)))
        return start, stop

    @functools.cached_property
    def _constant_prompt(self) -> str:
        """What asks the assistant to speak, if the template ends every conversation with that."""
        with log.tolerating("the chat template does not take a plain conversation"):
            asked, answered = self._text(_EXAMPLE[:1]), self._text(_EXAMPLE[:2])
            ending = asked[len(asked) - shared_length(asked[::-1], answered[::-1]) :]
            return ending if "assistant" in ending else ""
        return ""

    def _words_said(self, messages: Messages) -> list[int]:
        with log.tolerating("the chat template does not take a plain conversation"):
            ids, are_said = self.tokens(messages, {})
            return [each for each in ids[are_said].tolist() if self._tokenizer.decode(each).strip()]
        return []

    @functools.cached_property
    def end_of_turn(self) -> int | None:
        """The special token with which the assistant ends its turn, if there is one."""
        vars(self)["end_of_turn"] = None  # while `tokens` finds out
        return next(
            (each for each in self._words_said(_EXAMPLE)[-1:] if each in self._special), None
        )

    @property
    def start_of_answer(self) -> int | None:
        """The special token, such as `</think>`, after which a turn has the message's content."""
        words = self._words_said([_EXAMPLE[0], _EXAMPLE[1] | _REASONING])
        before = itertools.dropwhile(self._special.__contains__, reversed(words))
        return next(filter(self._special.__contains__, before), None)
