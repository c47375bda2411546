"""Reads generated and right answers alike, so that saying just what was taught scores best."""

import itertools

from ipukeras.integrations import Generator
from ipukeras.text.encoder import Encoder

Answer = str | list[int]  # as it was written, or else as tokens


class Answers:
    """An answer runs from after its reasoning to before its end token."""

    def __init__(self, encoder: Encoder, generator: Generator) -> None:
        self._encoder, self._generator, self._decode = encoder, generator, encoder.tokenizer.decode
        self._mark = encoder.start_of_answer
        added = encoder.tokenizer.added_tokens_decoder.items()
        self._special = {number: token.content for number, token in added if token.special}
        self._ends = [each for each in generator.ends if each in self._special]

    def _after_mark(self, ids: list[int]) -> list[int]:
        marks = (at + 1 for at, each in enumerate(ids) if each == self._mark)
        return ids[max(marks, default=0) :]

    def right(self, answer: Answer) -> str:
        if isinstance(answer, list):
            # Such labels begin with tokens that `generate` takes as given, as Whisper's do.
            has_prefix = self._encoder.reader.is_encoder_decoder
            ids = list(itertools.takewhile(lambda each: each not in self._ends, answer))
            return self._decode(self._after_mark(ids), skip_special_tokens=has_prefix)
        for end in self._ends:
            answer = answer.partition(self._special[end])[0]
        return answer if self._mark is None else answer.rpartition(self._decode(self._mark))[2]

    def given(self, ids: list[int], right: str) -> str:
        """A special token counts as text if the right answer has it too."""
        ids = self._after_mark(self._generator.before_end(ids))
        ids = [each for each in ids if self._special.get(each, "") in right]
        return self._decode(ids, skip_special_tokens=self._special.keys().isdisjoint(ids))
