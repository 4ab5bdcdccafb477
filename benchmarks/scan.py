"""`pg.scan` beside the usual loop over mask files: python -m benchmarks.scan (Linux)."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import pyguard_kernels as pg

CLASSES, VOID = 19, 255
FILES, ROUNDS = 100, 7


def street_scene(seed: int, width: int = 2048, height: int = 1024) -> Image.Image:
    """Overlapping ragged polygons, from large to small."""
    rng = np.random.default_rng(seed)
    image = Image.new("L", (width, height), VOID)
    draw = ImageDraw.Draw(image)
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    for size in np.geomspace(height, height / 60, 70):
        radii = size * rng.uniform(0.8, 1, angles.size)
        x = rng.uniform(0, width) + radii * np.cos(angles) * rng.uniform(0.3, 1.3)
        y = rng.uniform(0, height) + radii * np.sin(angles) * rng.uniform(0.3, 1)
        draw.polygon(list(zip(x, y, strict=True)), fill=int(rng.integers(CLASSES)))
    return image


def usual_loop(folder: Path) -> set[int]:
    values: set[int] = set()
    for path in folder.iterdir():
        values.update(np.unique(np.array(Image.open(path))).tolist())
    return values


def decode_only(folder: Path) -> None:
    for path in folder.iterdir():
        Image.open(path).load()


def our_scan(folder: Path, workers: int) -> set[int]:
    result = pg.scan(folder, CLASSES, ignore_index=VOID, workers=workers)
    assert result.ok and sum(result.histogram.values()) == FILES * 2048 * 1024
    return set(map(int, result.histogram))


def speed(folder: Path) -> None:
    for seed in range(FILES):
        street_scene(seed).save(folder / f"{seed}.png")
    cores = sorted(os.sched_getaffinity(0))
    contenders: dict[str, tuple[int, Callable[[], set[int] | None]]] = {
        "np.unique loop": (1, lambda: usual_loop(folder)),
        "decoding alone": (1, lambda: decode_only(folder)),
        "scan, one core": (1, lambda: our_scan(folder, 1)),
        "scan, two cores": (2, lambda: our_scan(folder, 2)),
    }
    expected = usual_loop(folder)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + ROUNDS):
        for name, (core_count, contender) in contenders.items():
            os.sched_setaffinity(0, cores[:core_count])
            start = time.perf_counter()
            values = contender()
            seconds[name].append(time.perf_counter() - start)
            assert values in (expected, None)
    os.sched_setaffinity(0, cores)
    size = statistics.mean(path.stat().st_size for path in folder.iterdir())
    print(f"{FILES} PNG masks of 1024 x 2048, {size / 1000:.0f} kB each; median of {ROUNDS} rounds")
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    for name, median in medians.items():
        ratio = medians["np.unique loop"] / median
        print(f"  {name:<16} {1000 * median / FILES:6.2f} ms a mask  {ratio:5.2f}x")


def peak_megabytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def peaks_around_scan(folder: Path, count: int) -> tuple[float, float]:
    scan = pg.scan  # the first use imports it
    before = peak_megabytes()
    result = scan(folder, CLASSES, ignore_index=VOID)
    assert result.ok and result.scanned == count
    return before, peak_megabytes()


def memory(folder: Path) -> None:
    print("peak memory of a fresh process, on clean masks of 256 x 512")
    street_scene(0, 512, 256).save(folder / "0.png")
    png = (folder / "0.png").read_bytes()
    for count in (2_000, 20_000):
        for number in range(count):
            (folder / f"{number}.png").write_bytes(png)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            before, after = pool.apply(peaks_around_scan, (folder, count))
        print(f"  {count:>6,} files  {after:6.1f} MB, of which the scan adds {after - before:.1f}")


def costly_files(folder: Path) -> dict[str, int]:
    """Writes them, and gives each one's name and decoded size in bytes."""
    rng = np.random.default_rng(0)
    scene = np.array(street_scene(0, 4096, 4096))
    scene[5, 5] = 33
    arrays = {
        "one_bad_pixel.png": scene,
        "all_bad.png": np.full_like(scene, 77),
        "equal_channels.png": np.dstack([scene] * 3),
        "16_bit_noise.png": rng.integers(0, 2**16, (2048, 4096), np.uint16),
        "distinct.npy": np.arange(2**22, dtype=np.int32).reshape(2048, -1),
        "fractions.npy": rng.random((2048, 2048), np.float32),
    }
    for name, array in arrays.items():
        if name.endswith(".npy"):
            np.save(folder / name, array)
        else:
            Image.fromarray(array).save(folder / name, compress_level=1)
    return {name: array.nbytes for name, array in arrays.items()}


def cost_of_scan(path: Path) -> tuple[float, float]:
    pg.scan([np.array([[0, CLASSES]] * 2)], CLASSES)  # imports what a bad mask needs
    before, start = peak_megabytes(), time.perf_counter()
    result = pg.scan(path, CLASSES, ignore_index=VOID, workers=1)
    assert len(result.bad) == 1
    return time.perf_counter() - start, peak_megabytes() - before


def limits(folder: Path) -> None:
    print("one bad file in a fresh process (target: at most 3 times the decoded mask)")
    for name, size in costly_files(folder).items():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, added = pool.apply(cost_of_scan, (folder / name,))
        print(f"  {name:<19} {seconds:5.2f} s  {added:5.1f} MB  {added * 2**20 / size:4.2f}x")


def main() -> None:
    for part in (speed, memory, limits):
        with tempfile.TemporaryDirectory() as folder:
            part(Path(folder))


if __name__ == "__main__":
    main()
