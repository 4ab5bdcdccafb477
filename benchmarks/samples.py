"""What naming a failure's samples adds to a training step: python -m benchmarks.samples

The added time is that of summarising one batch and receiving the summary, with its trip through
pickle. Workers would take the first part off the training process; here all of it is counted.
"""

import pickle
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils.data import DataLoader, default_collate

from benchmarks.scan import CLASSES, street_scene
from pyguard_kernels.guarding.samples import naming_samples
from pyguard_kernels.provenance.history import history

ROUNDS, STEPS = 60, 3


def scenes() -> tuple[list[Any], torch.nn.Module]:
    masks = (torch.from_numpy(np.array(street_scene(seed, 512, 512))) for seed in range(4))
    samples = [{"pixel_values": torch.rand(3, 512, 512), "labels": mask.long()} for mask in masks]
    config = transformers.SegformerConfig(num_labels=CLASSES)
    return samples, transformers.SegformerForSemanticSegmentation(config)


def photographs() -> tuple[list[Any], torch.nn.Module]:
    samples = [{"pixel_values": torch.rand(3, 224, 224), "labels": n % 2} for n in range(16)]
    return samples, transformers.ResNetForImageClassification(transformers.ResNetConfig())


def texts() -> tuple[list[Any], torch.nn.Module]:
    samples = [{"input_ids": torch.randint(30_000, (128,)), "labels": n % 2} for n in range(16)]
    return samples, transformers.BertForSequenceClassification(transformers.BertConfig())


def custom_collate(samples: list[Any]) -> Any:
    return default_collate(samples)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def added_seconds(samples: list[Any], collate: Callable[[Any], Any]) -> float:
    loader = DataLoader(samples, len(samples), collate_fn=collate)
    differences = []
    for _ in range(ROUNDS):
        plain = seconds(iter(loader).__next__)
        with naming_samples():
            traced = seconds(iter(loader).__next__)
            (batch,) = history.latest()
        traced += seconds(lambda fields=batch.fields: pickle.loads(pickle.dumps(fields)))
        differences.append(traced - plain)
    return statistics.median(differences)


def step_seconds(samples: list[Any], model: torch.nn.Module) -> float:
    batch, optimizer = default_collate(samples), torch.optim.AdamW(model.parameters())

    def step() -> None:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()

    return statistics.median([seconds(step) for _ in range(1 + STEPS)][1:])


def main() -> None:
    works = {
        "SegFormer-B0, 4 x 512 x 512": scenes,
        "ResNet-50, 16 x 224 x 224": photographs,
        "BERT-base, 16 x 128": texts,
    }
    for name, make in works.items():
        samples, model = make()
        step = step_seconds(samples, model)
        print(f"{name}: a step on the CPU takes {1000 * step:,.0f} ms (target: under 1% more)")
        for collate in (default_collate, custom_collate):
            added = added_seconds(samples, collate)
            print(f"  {collate.__name__:<16} adds {1000 * added:6.2f} ms, {added / step:.3%}")


if __name__ == "__main__":
    main()
