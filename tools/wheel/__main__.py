"""`make wheel`: follows pyproject.toml's recipe for cibuildwheel, for this Python alone."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import tomli

ROOT = Path(__file__).resolve().parents[2]
RECIPE = tomli.loads((ROOT / "pyproject.toml").read_text())["tool"]["cibuildwheel"]


def run(script: str, cwd: Path = ROOT) -> None:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "PYTHONPATH": ""}
    if subprocess.run(["bash", "-euc", script], cwd=cwd, env=environment).returncode:
        sys.exit(f"failed: {script}")


def only_wheel(folder: Path) -> Path:
    [wheel] = folder.glob("*.whl")
    return wheel


def main(work: Path) -> None:
    exports = "".join(f'export {name}="{text}"\n' for name, text in RECIPE["environment"].items())
    run(f"{exports}python -m build --wheel --outdir {shlex.quote(str(work))}")

    run(RECIPE["repair-wheel-command"].format(wheel=only_wheel(work).name, dest_dir="fit"), work)
    wheel = only_wheel(work / "fit")

    run(f"pip install -q --no-deps --target site fit/{wheel.name}", work)
    run(f'export PYTHONPATH="$PWD/site" PATH="$PWD/site/bin:$PATH"; {RECIPE["test-command"]}', work)

    (ROOT / "dist").mkdir(exist_ok=True)
    shutil.copy(wheel, ROOT / "dist")
    print(f"dist/{wheel.name}: {wheel.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
