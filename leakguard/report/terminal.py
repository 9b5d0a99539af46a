"""Run records as text, with curves, for a machine with no browser."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from leakguard.finding import Finding, merge
from leakguard.report.record import Record
from leakguard.sample import SIGNALS
from leakguard.wording import count, plain, size

BLOCKS, ASCII = "▁▂▃▄▅▆▇█", "_.-=+*#@"
_LABEL_WIDTH = 18
_FIGURES_WIDTH = 38


def sparkline(steps: Sequence[int], values: Sequence[float], width: int, shades: str = BLOCKS) -> str:
    """Evenly spaced in steps. A range under 2% of the level is drawn flat, so that noise does not look like growth."""
    columns = np.interp(np.linspace(steps[0], steps[-1], width), steps, values)
    low = min(values)
    span = max(max(values) - low, 0.02 * abs(low)) or 1
    return "".join(shades[round((value - low) / span * (len(shades) - 1))] for value in columns)


def findings_of(records: Sequence[Record]) -> list[Finding]:
    return merge(
        finding
        for record in sorted(records, key=lambda r: -r.header["started"])
        for finding in record.findings.values()
    )


def render(records: Sequence[Record], width: int = 100, shades: str = BLOCKS) -> str:
    findings = findings_of(records)
    parts = ["\n".join(_curves(record, width, shades)) for record in _by_run_and_rank(records)]
    return "\n\n".join([*parts, *(map(str, findings) if findings else ["No findings."])])


def as_json(records: Sequence[Record]) -> dict[str, Any]:
    return {
        "findings": [finding.to_dict() for finding in findings_of(records)],
        "records": [
            {
                **record.header,
                "file": str(record.path),
                "end": record.end,
                "damaged_lines": record.damaged_lines,
                "samples": [{"step": each["step"], "time": each["time"], **each["sample"]} for each in record.samples],
                "findings": [finding.to_dict() for finding in record.findings.values()],
            }
            for record in _by_run_and_rank(records)
        ],
    }


def _by_run_and_rank(records: Sequence[Record]) -> list[Record]:
    """Oldest run first. A run's ranks start together, so a rank seen again begins the next run."""
    runs: list[dict[int, Record]] = [{}]
    for record in records:
        if record.rank in runs[-1]:
            runs.append({})
        runs[-1][record.rank] = record
    return [run[rank] for run in runs for rank in sorted(run)]


def _curves(record: Record, width: int, shades: str) -> Iterator[str]:
    began = time.strftime("%Y-%m-%d %H:%M", time.localtime(record.header["started"]))
    steps = f"steps {record.samples[0]['step']:,} to {record.samples[-1]['step']:,}" if record.samples else "no samples"
    end = record.end or "did not end: killed, or still running"
    yield plain(f"rank {record.rank}, {record.header.get('phase', 'train')}, started {began}, {steps}, {end}")
    for name, gauge in SIGNALS.items():
        at, values = record.curve(name)
        if values:
            show = size if gauge.in_bytes else count
            line = sparkline(at, values, max(10, min(60, width - _LABEL_WIDTH - _FIGURES_WIDTH - 4)), shades)
            yield f"  {name:{_LABEL_WIDTH}}{line}  {show(values[0])} -> {show(values[-1])}, peak {show(max(values))}"
    if record.damaged_lines:
        yield f"  ({record.damaged_lines} damaged lines were passed over)"
