"""A result as plain data, with every bad file in it."""

import math
from collections.abc import Mapping
from typing import Any

from pyguard_kernels.diagnosis.evidence import Number
from pyguard_kernels.diagnosis.numbers import show
from pyguard_kernels.scanning.kinds import glob_of
from pyguard_kernels.scanning.summary import Summary


def render(result: Summary) -> dict[str, Any]:
    return {
        "ok": result.ok,
        "interrupted": result.interrupted,
        "scanned": result.scanned,
        "total": result.total,
        "settings": _as_json(result.settings.as_keywords()),
        "findings": [
            {
                **vars(finding),
                "settings": _as_json(finding.settings),
                "details": list(finding.details),
                "sources": list(finding.sources),
                "colours": [{"rgb": list(c), "count": n} for c, n in finding.colours.items()],
            }
            for finding in result.findings
        ],
        "bad": [
            {
                "source": entry.source,
                "part": entry.part,
                "count": entry.facts.count,
                "values": _by_value(entry.values),
                "first_position": list(entry.facts.positions[0]),
                "first_value": _finite_or_text(entry.facts.values[0]),
                "shape": list(entry.facts.shape),
            }
            for entry in result.bad
        ],
        "unreadable": [entry._asdict() for entry in result.unreadable],
        "skipped": [
            {"reason": reason, "count": count, "names": sorted(result.skipped.names[reason])}
            for reason, count in sorted(result.skipped.counts.items())
        ],
        "histogram": _by_value(result.histogram),
        "unlisted": result.unlisted,
        "missing_classes": result.missing_classes,
        "groups": [
            {
                "glob": glob_of([g]),
                "mode": g.mode,
                "count": g.count,
                "verdict": g.verdict,
                "folder": g.folder,
            }
            for g in result.groups
            if result.unit == "file"
        ],
    }


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    if "ignore_index" not in settings:
        return settings
    return {**settings, "ignore_index": list(map(_finite_or_text, settings["ignore_index"]))}


def _by_value(counts: Mapping[Number, int]) -> dict[str, int]:
    return {show(value): count for value, count in counts.items()}


def _finite_or_text(value: Number) -> Number | str:
    return value if math.isfinite(value) else show(value)  # JSON has no NaN
