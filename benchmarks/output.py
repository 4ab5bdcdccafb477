"""Results as a Markdown table, as JSON and as a plot."""

import json
import os
import platform
import re
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.harness import Result
from benchmarks.memory import Peak
from pyguard_kernels import _native

HEADER = "| Work | Ours | GB/s | Peer | Its cost | Ratio | Target |\n|---|--:|--:|---|--:|--:|---|"


def machine(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    huge = ", THP_MEM_ALLOC_ENABLE=1" if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1" else ""
    return (
        f"{names[0] if names else platform.machine()}, {_native.current_isa()}, "
        f"{torch.get_num_threads()} thread(s), torch {torch.__version__}{huge}"
    )


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.2f} µs"


def _work(result: Result | Peak) -> str:
    return result.case + ", deferred" * (isinstance(result, Result) and result.deferred)


def row(result: Result | Peak) -> str:
    if isinstance(result, Peak):
        ours, theirs = (f"{size / 1e6:,.1f} MB" for size in (result.bytes, result.peer_bytes))
        speed = ""
    else:
        ours, theirs = _time(result.seconds), _time(result.peer_seconds)
        speed = f"{result.gigabytes_per_second:.1f}" if result.gigabytes_per_second else ""
    target = ""
    if result.target:
        target = f"{result.target:.3g}x {'met' if result.ratio >= result.target else 'MISSED'}"
    cells = [_work(result), ours, speed, result.peer, theirs]
    return "| " + " | ".join([*cells, f"{result.ratio:.3g}x", target]) + " |"


def save(results: list[Result | Peak], title: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    document = {"machine": title, "results": [asdict(result) for result in results]}
    path.write_text(json.dumps(document, indent=1))


def plot(results: list[Result | Peak], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    cases = list(dict.fromkeys(map(_work, results)))
    figure = Figure(figsize=(10, 1.6 + 0.22 * len(cases)), layout="constrained")
    axes = figure.subplots()
    for peer in dict.fromkeys(result.peer for result in results):
        of_peer = [result for result in results if result.peer == peer]
        axes.scatter(
            [r.ratio for r in of_peer],
            [cases.index(_work(r)) for r in of_peer],
            label=peer,
            zorder=3,
        )
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(cases)), cases, fontsize=8)
    axes.set(xlabel="times better than the peer", ylim=(len(cases), -1))
    axes.grid(alpha=0.3)
    figure.suptitle(title, fontsize=10)
    figure.legend(loc="outside lower center", ncols=4, fontsize=8)
    figure.savefig(path, dpi=90)
