"""Prints the measured rows as Markdown, worst first."""

import json
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.timing import ratios, spread

Record = dict[str, Any]

ASKED_MEAN = 2.0
# A model that is short of the asked ratio may have this one, at this share of the ceiling.
LEAST_RATIO, ENOUGH_SHARE = 1.2, 0.8
MOST_MEMORY = 1.1
_CACHES = {
    "cold": "empty for each run",
    "shared": "empty at the start of the table",
    "kept": "kept from earlier runs",
}
_COLUMNS = ["Kind", "Size", "Method", "Against", "Their time / ours", "Share of ceiling", "Asked"]
_COLUMNS += ["Met", "Seconds, theirs and ours", "Peak MiB, theirs and ours", "Results"]


def read(file: Path) -> list[Record]:
    """A row that was measured again replaces the earlier one."""
    records = map(json.loads, file.read_text().splitlines())
    return list({name(record): record for record in records}.values())


def name(record: Record) -> str:
    return f"{record['kind']}, {record['size']}, {record['method']}"


def is_sound(record: Record) -> bool:
    return "seconds" in record and not record["differences"]


def _ratios(record: Record, against: str | None = None) -> list[float]:
    return ratios(record["seconds"][against or record["baseline"]], record["seconds"]["ours"])


def _ratio(record: Record) -> float:
    return statistics.median(_ratios(record))


def _share(record: Record) -> float:
    seconds = statistics.median(record["seconds"]["ours"])
    return (record["flops"] or 0) * record["count"] / seconds / record["ceiling"]


def _may_use_ceiling(record: Record) -> bool:
    return record["asked"] > LEAST_RATIO


def is_met(record: Record) -> bool:
    is_near_ceiling = _may_use_ceiling(record) and _share(record) >= ENOUGH_SHARE
    return _ratio(record) >= (LEAST_RATIO if is_near_ceiling else record["asked"])


def _memory(record: Record) -> float:
    return record["peak"]["ours"] / record["peak"][record["baseline"]]


def _line(cells: Iterable[Any]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _table(columns: list[str], rows: Iterable[Iterable[Any]]) -> str:
    return "\n".join([_line(columns), "|---" * len(columns) + "|", *map(_line, rows)])


def _cells(record: Record) -> list[str]:
    pair = record["baseline"], "ours"
    asked = f"{record['asked']}" + f", or {ENOUGH_SHARE:.0%}" * _may_use_ceiling(record)
    differences = [f"{what} differs by {x:.1%}" for what, x in record["differences"].items()]
    return [
        *(record[key] for key in ("kind", "size", "method", "baseline")),
        spread(_ratios(record)) if len(_ratios(record)) > 1 else f"{_ratio(record):.2f}",
        f"{_share(record):.0%}" if record["flops"] else "",
        asked,
        "yes" if is_met(record) else "no",
        ", ".join(f"{statistics.median(record['seconds'][each]):.1f}" for each in pair),
        ", ".join(f"{record['peak'][each]:.0f}" for each in pair)
        + " (over)" * (_memory(record) > MOST_MEMORY),
        ", ".join(differences) or "agree",
    ]


def _mean(records: Iterable[Record]) -> str:
    return f"{statistics.geometric_mean(map(_ratio, records)):.2f}"


def _means(records: list[Record], key: str) -> str:
    groups = {each[key]: [r for r in records if r[key] == each[key]] for each in records}
    rows = [
        (
            title,
            _mean(group),
            f"{_ratio(group[0]):.2f}",
            f"{sum(map(is_met, group))} of {len(group)}",
        )
        for title, group in groups.items()
    ]
    rows.sort(key=lambda row: float(row[1]))
    return _table([key.capitalize(), "Geometric mean", "Worst", "Rows met"], rows)


def _others(records: list[Record]) -> Iterator[list[str]]:
    for record in records:
        for other in sorted(record["seconds"].keys() - {"ours", "plain", record["baseline"]}):
            yield [
                name(record),
                other,
                spread(_ratios(record, other)),
                f"{record['peak'][other]:.0f}",
            ]


def _summary(records: list[Record]) -> Iterator[str]:
    def all_of(key: str) -> list[Any]:
        return sorted({record[key] for record in records})

    worst, largest = records[0], max(records, key=_memory)
    yield f"Geometric mean of {len(records)} rows: {_mean(records)} (asked: {ASKED_MEAN})."
    yield f"Rows that meet what is asked: {sum(map(is_met, records))}."
    yield f"Worst row: {name(worst)}, at {_ratio(worst):.2f}."
    over = sum(_memory(record) > MOST_MEMORY for record in records)
    yield (
        f"Rows whose peak memory is over {MOST_MEMORY} times the other side's: {over}. "
        f"The highest is {name(largest)}, at {_memory(largest):.2f}."
    )
    yield f"Processor: {'; '.join(all_of('machine'))}."
    ceilings = [each / 1e9 for each in all_of("ceiling")]
    yield f"Matrix ceiling: {spread(ceilings, 0)} GFLOP/s. Skipped work counts towards a share."
    yield f"Plain runs of about {' or '.join(f'{each:g}' for each in all_of('length'))} s."
    yield f"Cache of native builds: {'; '.join(_CACHES[each] for each in all_of('cache'))}."


def markdown(records: list[Record]) -> str:
    timed = sorted((each for each in records if "seconds" in each), key=_ratio)
    parts = [f"**Failed: {name(each)}.**" for each in records if "seconds" not in each]
    if timed:
        parts += [
            _table(_COLUMNS, map(_cells, timed)),
            _means(timed, "method"),
            _means(timed, "kind"),
        ]
        if others := list(_others(timed)):
            parts.append(_table(["Row", "Against", "Their time / ours", "Their peak MiB"], others))
        parts.append("\n".join(f"- {line}" for line in _summary(timed)))
    return "\n\n".join(parts)
