"""Runs suites, prints a table, and writes JSON and a plot for each."""

import argparse
import sys
import traceback
from pathlib import Path

import torch

from benchmarks import output
from benchmarks.suites import SUITES, measurements


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument(
        "--out", type=Path, help="file name, without a suffix (default: results/SUITE)"
    )
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    chosen = [m for m in measurements(options.suite, options.device) if options.only in m.name]
    if not chosen:
        parser.error(f"no case's name holds {options.only!r}")

    stem = options.out or Path("results") / options.suite
    title = f"{options.suite}: {output.machine(options.device)}"
    worst_first = options.suite == "sweep"
    print(f"\n{title}\n\n{output.HEADER}")
    results, failed = [], []
    for name, take in chosen:
        try:
            measured = take()
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        results += measured
        if worst_first:
            results.sort(key=lambda result: result.ratio)
        else:
            print("\n".join(map(output.row, measured)), flush=True)
        output.save(results, title, stem.with_suffix(".json"))
    if worst_first:
        print("\n".join(map(output.row, results)))
    if results:
        output.plot(results, title, stem.with_suffix(".png"))
    if failed:
        sys.exit("These cases failed:\n" + "\n".join(failed))


main()
