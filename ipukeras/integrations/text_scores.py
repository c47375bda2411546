"""Scores of generated text against the right answers, from the libraries that define them."""

import functools
import re
import statistics
from collections.abc import Callable
from typing import NamedTuple

# ROUGE's own words, and those of the scripts that it would drop. Some scripts have no spaces.
_WORD = re.compile(
    r"[a-z0-9]+|[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]"
    r"|[\u0370-\u0dff\u0f00-\u1cff\u1f00-\u1fff\uac00-\ud7af]+"
)


class TextScore(NamedTuple):
    function: Callable[[list[str], list[str]], float]  # of the generated texts and the right ones
    higher_is_better: bool


def _exact_match(texts: list[str], answers: list[str]) -> float:
    return statistics.fmean(a.strip() == b.strip() for a, b in zip(texts, answers, strict=True))


def _rouge(kind: str, texts: list[str], answers: list[str]) -> float:
    from torchmetrics.functional.text import rouge_score

    found = rouge_score(
        texts, answers, normalizer=str.lower, tokenizer=_WORD.findall, rouge_keys=kind
    )
    return float(found[f"{kind}_fmeasure"])


def _bleu(texts: list[str], answers: list[str]) -> float:
    import sacrebleu

    return sacrebleu.corpus_bleu(texts, [answers], force=True).score / 100


def _error_rate(kind: str, texts: list[str], answers: list[str]) -> float:
    import jiwer

    return float(getattr(jiwer, kind)(answers, texts))


TEXT_SCORES = {
    "exact_match": TextScore(_exact_match, True),
    "rouge": TextScore(functools.partial(_rouge, "rougeL"), True),
    "rouge1": TextScore(functools.partial(_rouge, "rouge1"), True),
    "rouge2": TextScore(functools.partial(_rouge, "rouge2"), True),
    "bleu": TextScore(_bleu, True),
    "wer": TextScore(functools.partial(_error_rate, "wer"), False),
    "cer": TextScore(functools.partial(_error_rate, "cer"), False),
}
