"""Run records as text, with curves, for a machine with no browser."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from leakguard.model.finding import Finding, merge
from leakguard.model.sample import SIGNALS
from leakguard.report.record import Record
from leakguard.wording import count, plain, size

BLOCKS, ASCII = "▁▂▃▄▅▆▇█", "_.-=+*#@"
_LABEL_WIDTH = 18
_FIGURES_WIDTH = 38


def sparkline(steps: Sequence[int], values: Sequence[float], width: int, shades: str = BLOCKS) -> str:
    """Columns are evenly spaced in steps. The height is at least 2% of the level, lest noise look like growth."""
    columns = np.interp(np.linspace(steps[0], steps[-1], width), steps, values)
    low = min(values)
    span = max(max(values) - low, 0.02 * abs(low)) or 1
    return "".join(shades[round((value - low) / span * (len(shades) - 1))] for value in columns)


def findings_of(records: Sequence[Record]) -> list[Finding]:
    """Return one finding for each bug, with the figures of the latest run that had it."""
    return merge(finding for run in reversed(_runs(records)) for record in run for finding in record.findings.values())


def render(records: Sequence[Record], width: int = 100, shades: str = BLOCKS) -> str:
    """Show each run with its own findings, so that a bug fixed since is not laid at the latest run's door."""
    parts: list[str] = []
    for run in _runs(records):
        began = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(min(record.started for record in run)))
        heading = plain(f"== {run[0].path.parent}: {run[0].header.get('phase', 'train')}, started {began}")
        parts.append("\n".join([heading, *(line for record in run for line in _curves(record, width, shades))]))
        parts += list(map(str, findings_of(run))) or ["No findings."]
    return "\n\n".join(parts)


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
            for run in _runs(records)
            for record in run
        ],
    }


def _runs(records: Sequence[Record]) -> list[list[Record]]:
    """Group records by run, oldest first. Ranks start together, so one seen again in a folder begins the next run."""
    runs: list[dict[int, Record]] = []
    latest: dict[Path, dict[int, Record]] = {}
    for record in sorted(records, key=lambda each: each.started):
        run = latest.get(record.path.parent)
        if run is None or record.rank in run:
            runs.append(run := {})
        run[record.rank] = record
        latest[record.path.parent] = run
    return [[run[rank] for rank in sorted(run)] for run in runs]


def _curves(record: Record, width: int, shades: str) -> Iterator[str]:
    steps = f"steps {record.samples[0]['step']:,} to {record.samples[-1]['step']:,}" if record.samples else "no samples"
    yield plain(f"rank {record.rank}, {steps}, {record.end or 'did not end: killed, or still running'}")
    for name, gauge in SIGNALS.items():
        at, values = record.curve(name)
        if values:
            show = size if gauge.in_bytes else count
            line = sparkline(at, values, max(10, min(60, width - _LABEL_WIDTH - _FIGURES_WIDTH - 4)), shades)
            yield f"  {name:{_LABEL_WIDTH}}{line}  {show(values[0])} -> {show(values[-1])}, peak {show(max(values))}"
    if record.damaged_lines:
        yield f"  damaged lines passed over: {record.damaged_lines}"
