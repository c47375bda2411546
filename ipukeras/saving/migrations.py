"""Brings the contents of an archive from an earlier format version up to the present one."""

import json
from typing import Any

import torch

VERSION = 3


def _observer_from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    if "totals" in state:  # a function, whose outputs were not kept
        return state | {"kept": None, "bytes": 0}
    if "classes" not in state:
        return state
    (kept,) = state["parts"]  # a named score, in torchmetrics' state
    if (matrix := kept.get("confmat")) is not None:
        hits = matrix.diagonal()
        kept = {"tp": hits, "fp": matrix.sum(0) - hits, "fn": matrix.sum(1) - hits}
    elif "tp" in kept and len(kept["tp"]) == 1:  # of class 1
        pairs = {"tp": ("tn", "tp"), "fp": ("fn", "fp"), "fn": ("fp", "fn")}
        kept = {name: torch.cat([kept[key] for key in pair]) for name, pair in pairs.items()}
    return {"statistics": kept}


def _from_version_1(content: dict[str, Any]) -> None:
    content |= {"columns": {}, "was_trainable": {}, "loss_state_dicts": [], "score": None}
    content |= {"attribute_state_dicts": {}, "base": {}}
    if progress := content.get("progress"):
        progress["learning_rate"] |= {"factor": 1.0, "run": [0, None]}
        progress |= {"own_steps": 0, "splitters": {}}
        # The JIT's state named shapes by hashes of class paths. Without it, the JIT starts afresh.
        runner = progress["runner"]
        for state in (runner, *runner.get("grid", {}).get("choices", {}).values()):
            state.pop("tiers", None)
    if resume := content.get("resume"):
        resume["attributes"] = {}
        resume["fit"]["groups_before_epoch"] = [resume["fit"]["groups_before_epoch"]]
        tally = resume["fit"]["tally"]
        tally["observers"] = list(map(_observer_from_version_1, tally["observers"]))
        for state in resume["callbacks"].values():
            if isinstance(state, dict) and state.keys() == {"columns", "rows"}:  # a CSVLogger's
                state["lines"] = "\n".join(map(json.dumps, state["rows"]))


def _function_from_version_2(state: dict[str, Any]) -> dict[str, Any]:
    """A metric function's pairs of output and target, or only its sums if it kept none."""
    pairs = state["kept"] or []
    columns = list(map(list, zip(*pairs, strict=True)))
    kept = {"nesting": (0, 0), "rows": [len(y) for _, y in pairs], "columns": columns}
    return {"kept": kept, "earlier": ({}, 0) if pairs else (state["totals"], state["rows"])}


def _from_version_2(content: dict[str, Any]) -> None:
    content["loose_weights"] = {}
    if progress := content.get("progress"):
        for trainer in (progress, *progress.get("members", {}).values()):
            trainer["avoids_single_rows"] = False
    if resume := content.get("resume"):
        tally = resume["fit"]["tally"]
        tally["observers"] = [
            _function_from_version_2(state) if "totals" in state else state
            for state in tally["observers"]
        ]
        resume["modes"] = {}


_STEPS = {1: _from_version_1, 2: _from_version_2}


def migrate(content: dict[str, Any]) -> None:
    for version in range(int(content["format_version"]), VERSION):
        _STEPS[version](content)
    content["format_version"] = VERSION
