"""What `guard` and `watch` cost: for one op, and for whole training steps."""

import argparse
import contextlib
import timeit
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pyguard_kernels as pg
from benchmarks.harness import Call, Case, measure
from benchmarks.output import machine

Block = Callable[[], contextlib.AbstractContextManager[object]]
Loss = Callable[[Callable[..., Any]], Tensor]  # of a model, or its compiled form, on a fixed batch
Training = tuple[nn.Module, Loss]

CLASSES = 150
WATCHED = ", watched with AdamW"
WATCH_TARGET = 1.08  # of the plain step
COMPILED = ", compiled"


def small_ops(device: str) -> dict[str, Call]:
    """So small that the scan is next to nothing, and the guard's own work is what shows."""
    table, ids = torch.randn(8, 8, device=device), torch.arange(8, device=device)
    column, p = ids[:, None], table.sigmoid()
    return {
        "add (not guarded)": lambda: table + table,
        "gather": lambda: table.gather(1, column),
        "scatter_": lambda: table.scatter_(1, column, 1.0),
        "table[ids]": lambda: table[ids],
        "embedding": lambda: F.embedding(ids, table),
        "one_hot": lambda: F.one_hot(ids, 8),
        "binary_cross_entropy": lambda: F.binary_cross_entropy(p, p),
        "cross_entropy": lambda: F.cross_entropy(table, ids),
    }


def _least_times(ops: dict[str, Call], blocks: list[Block]) -> list[dict[str, float]]:
    times: list[dict[str, float]] = [dict.fromkeys(ops, float("inf")) for _ in blocks]
    for _ in range(40):
        for block, least in zip(blocks, times, strict=True):
            with block():
                for name, op in ops.items():
                    least[name] = min(least[name], timeit.timeit(op, number=200) / 200 * 1e6)
    return times


def report_ops(device: str) -> None:
    """This must come first: the overrides stay in the process once the guard has been on."""
    ops = small_ops(device)
    (never,) = _least_times(ops, [contextlib.nullcontext])
    for op in ops.values():
        expected = op().clone()
        with pg.guard():
            assert torch.equal(op(), expected)
    off, on = _least_times(ops, [contextlib.nullcontext, pg.guard])
    print("| Op | torch | Guard on | Guard off again |\n|---|--:|--:|--:|")
    for name, base in never.items():
        print(
            f"| {name} | {base:.1f} µs | {on[name] - base:+.1f} µs | {off[name] - base:+.1f} µs |"
        )


def _convolutions(before: int, after: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(inplace=True)),
        *(nn.Conv2d(after, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(inplace=True)),
    )


class UNet(nn.Module):
    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width]
        self.down = nn.ModuleList(map(_convolutions, [3, *widths], widths))
        self.up = nn.ModuleList(_convolutions(3 * w, w) for w in widths[-2::-1])
        self.pool, self.head = nn.MaxPool2d(2), nn.Conv2d(width, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(x := block(self.pool(x) if skips else x))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skip], 1))
        return self.head(x)


def segmentation(width: int, classes: int, size: int, device: str) -> Training:
    batch, size = (8, 4 * size) if device == "cuda" else (2, size)
    model = UNet(width, classes).to(device)
    images = torch.randn(batch, 3, size, size, device=device)
    masks = torch.randint(classes, (batch, size, size), device=device)
    return model, lambda run: F.cross_entropy(run(images), masks, ignore_index=255)


def bert(device: str) -> Training:
    from transformers import BertConfig, BertForMaskedLM

    mini = {
        "vocab_size": 4096,
        "hidden_size": 256,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
    }
    config = BertConfig() if device == "cuda" else BertConfig(intermediate_size=1024, **mini)
    model = BertForMaskedLM(config).to(device)
    ids = torch.randint(config.vocab_size, (32 if device == "cuda" else 4, 128), device=device)
    return model, lambda run: run(ids, labels=ids).loss


def segformer(device: str) -> Training:
    """SegFormer-B0, with its own resize and loss."""
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=19)).to(device)
    batch, size = (8, 512) if device == "cuda" else (2, 128)
    images = torch.randn(batch, 3, size, size, device=device)
    masks = torch.randint(19, (batch, size, size), device=device)
    return model, lambda run: run(images, labels=masks).loss


class Decoder(nn.Module):
    """Attention written out op by op, with a mask of -inf: the most that `watch` has to check."""

    def __init__(self, width: int, layers: int, tokens: int) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(tokens, width), nn.Linear(width, tokens)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers))
        self.attend = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(layers))
        self.mix = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(layers)
        )

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids)
        mask = x.new_full((ids.shape[1],) * 2, -torch.inf).triu(1)
        for norm, attend, mix in zip(self.norms, self.attend, self.mix, strict=True):
            q, k, v = attend(norm(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
            x = x + mix(((q @ k.mT / 8 + mask).softmax(-1) @ v).transpose(1, 2).flatten(2))
        return self.head(x)


def decoder(device: str) -> Training:
    batch, width, layers = (32, 768, 12) if device == "cuda" else (4, 256, 4)
    ids = torch.randint(4096, (batch, 128), device=device)
    model = Decoder(width, layers, 4096).to(device)
    return model, lambda run: F.cross_entropy(run(ids).flatten(0, 1), ids.flatten())


def trainings(device: str) -> Iterator[tuple[str, Callable[[], Training], list[str]]]:
    of_compiled = [
        "guard",
        *["guard, deferred"] * (device == "cuda"),
        "watch",
    ]  # a CPU never defers
    tools = [*of_compiled, "detect_anomaly"]
    yield "U-Net", partial(segmentation, 32, 19, 96, device), tools
    yield (
        f"U-Net, {CLASSES} classes",
        partial(segmentation, 16, CLASSES, 192, device),
        ["guard, fuse"],
    )
    yield "BERT", partial(bert, device), tools
    yield f"U-Net{WATCHED}", partial(segmentation, 32, 19, 96, device), ["watch"]
    yield f"BERT{WATCHED}", partial(bert, device), ["watch"]
    yield f"Decoder{WATCHED}", partial(decoder, device), ["watch"]
    yield f"SegFormer{COMPILED}", partial(segformer, device), of_compiled
    yield f"BERT{COMPILED}", partial(bert, device), of_compiled


def step_case(name: str, training: Training, tools: list[str]) -> Case:
    model, loss_of = training
    run = torch.compile(model) if name.endswith(COMPILED) else model
    kind = torch.optim.AdamW if name.endswith(WATCHED) else torch.optim.SGD
    optimizer = kind(model.parameters(), lr=0)  # so that every step is the same
    blocks: dict[str, Block] = {
        "guard": pg.guard,
        "guard, deferred": partial(pg.guard, deferred=True),
        "guard, fuse": partial(pg.guard, fuse=True),
        "watch": partial(pg.watch, model),
        "detect_anomaly": torch.autograd.detect_anomaly,
    }

    def step(block: Block = contextlib.nullcontext) -> Tensor:
        torch.manual_seed(0)
        with block():
            optimizer.zero_grad()
            loss = loss_of(run)
            loss.backward()
            optimizer.step()
        return loss.detach()

    for tool in tools:
        for _ in range(6):  # past the first calls, in which the guard looks for likely mistakes
            torch.testing.assert_close(step(blocks[tool]), step())
    return Case(name, step, {tool: partial(step, blocks[tool]) for tool in tools})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.guard", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--rounds", type=int, default=61, help="interleaved rounds of one step each"
    )
    parser.add_argument("--only", default="", help="run the steps whose name holds this text")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Anomaly Detection has been enabled")
    torch.manual_seed(0)

    print(f"guard: {machine(options.device)}\n")
    report_ops(options.device)
    print("\n| Step | Plain | With | Time | Ratio |\n|---|--:|---|--:|--:|")
    for name, build, tools in trainings(options.device):
        if options.only in name:
            case = step_case(name, build(), tools)
            for row in measure("guard", case, options.device, options.rounds, round_seconds=0):
                times = f"{row.seconds * 1e3:.0f} ms | {row.peer} | {row.peer_seconds * 1e3:.0f} ms"
                is_over = row.peer == "watch" and row.ratio >= WATCH_TARGET
                verdict = f", over the target of {WATCH_TARGET}x" * is_over
                print(f"| {name} | {times} | {row.ratio:.3f}x{verdict} |", flush=True)


if __name__ == "__main__":
    main()
