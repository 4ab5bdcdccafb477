"""Every function, by every way in, on inputs that nothing was tuned for. The worst come first."""

from benchmarks.sweep import checks, losses, masks, modes
from benchmarks.sweep.inputs import Cases

ROUNDS, ROUND_SECONDS = 5, 0.01


def cases(device: str) -> Cases:
    for family in checks, losses, masks, modes:
        yield from family.cases(device)
