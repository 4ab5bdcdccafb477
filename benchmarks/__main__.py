"""Runs suites, prints a table, and writes JSON and a plot for each."""

import argparse
import importlib
from pathlib import Path

import torch

from benchmarks import output
from benchmarks.harness import measure

SUITES = ["checks", "losses", "step", "sweep"]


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
    torch.manual_seed(0)

    suite = importlib.import_module(f"benchmarks.{options.suite}")
    title = f"{options.suite}: {output.machine(options.device)}"
    worst_first = options.suite == "sweep"
    print(f"\n{title}\n\n{output.HEADER}")
    results = []
    for name, build in suite.cases(options.device):
        if options.only in name:
            measured = measure(
                options.suite, build(name), options.device, suite.ROUNDS, suite.ROUND_SECONDS
            )
            results += measured
            if not worst_first:
                print("\n".join(map(output.row, measured)), flush=True)
    if not results:
        parser.error(f"no case's name holds {options.only!r}")
    if worst_first:
        results.sort(key=lambda result: result.ratio)
        print("\n".join(map(output.row, results)))
    output.save(results, title, options.out or Path("results") / options.suite)


main()
