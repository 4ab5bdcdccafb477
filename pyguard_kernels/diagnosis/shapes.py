"""The reports for tensors whose shapes do not fit each other."""

from pyguard_kernels.diagnosis.evidence import Where
from pyguard_kernels.diagnosis.message import compose
from pyguard_kernels.diagnosis.report import Report

Shape = tuple[int, ...]


def explain_class_target_shape(op: str, logits: Shape, target: Shape, where: Where) -> Report:
    """For class ids whose shape is not that of the logits without the class dimension."""
    headline = (
        f"target has shape {target}, expected {logits[:1] + logits[2:] if len(logits) > 1 else ()}"
    )
    return compose(Report("shape", op, "target"), headline, [("input", str(logits))], where)


def explain_shape(op: str, name: str, shape: Shape, expected: Shape, where: Where) -> Report:
    """For a `weight`, a `pos_weight` or an elementwise `target` that does not match or broadcast."""
    return compose(
        Report("shape", op, name), f"{name} has shape {shape}, expected {expected}", [], where
    )
