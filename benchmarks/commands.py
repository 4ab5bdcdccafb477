"""What starting up costs, each in a fresh process: python -m benchmarks.commands"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

ROUNDS = 7
IMPORT = "import timeit, torch; print(timeit.timeit('import pyguard_kernels',  number=1))"


def python(*arguments: str | Path) -> str:
    return subprocess.run(
        [sys.executable, *arguments], check=True, capture_output=True, text=True
    ).stdout


def main() -> None:
    python("-m", "compileall", "-q", Path(__file__).parents[1] / "src")  # as pip does
    added = statistics.median(float(python("-c", IMPORT)) for _ in range(ROUNDS))
    print(f"import pyguard_kernels adds {added * 1e3:.1f} ms to import torch (target: under 30)")
    with tempfile.TemporaryDirectory() as name:
        script, mask = Path(name, "script.py"), Path(name, "mask.png")
        script.write_text("import torch; torch.optim.SGD([torch.zeros(3)[torch.tensor([1])]])")
        Image.frombytes("L", (2, 1), b"\0\1").save(mask)
        commands = {
            "python script.py": [script],
            "pyguard run script.py": ["-m", "pyguard_kernels", "run", script],
            "pyguard scan mask.png": ["-m", "pyguard_kernels", "scan", mask],
            "pyguard info": ["-m", "pyguard_kernels", "info"],
        }
        times: dict[str, list[float]] = {label: [] for label in commands}
        for _ in range(ROUNDS):
            for label, arguments in commands.items():
                start = time.perf_counter()
                python(*arguments)
                times[label].append(time.perf_counter() - start)
    for label, seconds in times.items():
        print(f"{label}: {statistics.median(seconds):.2f} s")


if __name__ == "__main__":
    main()
