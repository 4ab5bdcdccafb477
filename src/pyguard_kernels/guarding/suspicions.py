"""What torch accepts but is almost surely a mistake. Each gives one warning for a call site.

Most need a pass of their own over the data, so they look only at a site's first few calls.
"""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyguard_kernels.diagnosis import mistakes
from pyguard_kernels.diagnosis.evidence import FINITE, RANGE, WHOLE, Facts, Rule, Where
from pyguard_kernels.diagnosis.message import explain_empty_mean
from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.guarding.patching import replaced, shared
from pyguard_kernels.guarding.readable import is_readable
from pyguard_kernels.ops import cross_entropy
from pyguard_kernels.ops.stand_ins import rounding_slack
from pyguard_kernels.runtime import backend
from pyguard_kernels.runtime.dispatch import enforce_with_verdict
from pyguard_kernels.runtime.failures import explained, warn
from pyguard_kernels.runtime.reading import describe_values, find_offenders
from pyguard_kernels.runtime.site import locate, record_site

FIRST_CALLS = 5
_VOID = 255
_SLACK = 0.01  # rounding, in sums of bfloat16 probabilities too


@dataclass
class _History:
    """One op at one call site."""

    site: Any  # keeps alive the code whose id is in the key
    calls: int = 0
    has_real_labels: bool = False  # anything but 0 and the ignored value has occurred
    warned: set[str] = field(default_factory=set)


_lock = threading.Lock()
_histories: dict[tuple[Any, ...], _History] = {}
_empty_means: set[Any] = set()


def forget() -> None:
    """Makes every call site new again."""
    _histories.clear()
    _empty_means.clear()


def _if_early(op: str, t: Tensor) -> _History | None:
    """The site's history, if this is one of its first calls and may wait for the device."""
    site = record_site(3, with_modules=False)
    key = (op, *[(id(entry[0]), entry[1]) for entry in site])
    history = _histories.get(key) or _histories.setdefault(key, _History(site))
    if history.calls >= FIRST_CALLS or not t.numel():
        return None
    if _is_capturing(t):
        return None
    history.calls += 1
    return history


def _is_capturing(t: Tensor) -> bool:
    # The extension knows only the devices that it has been used on.
    return backend.native.is_capturing() or (t.is_cuda and torch.cuda.is_current_stream_capturing())


def _warn_once(history: _History, explain: partial[Report]) -> None:
    with _lock:
        if explain.func.__name__ in history.warned:
            return
        history.warned.add(explain.func.__name__)
    where = locate()
    warn(explain(where), where)


def _outside_unit_interval(op: str, name: str, t: Tensor) -> Facts | None:
    slack = max(_SLACK, rounding_slack(t.dtype))
    if find_offenders(t, Rule(RANGE, -slack, 1 + slack, None, op, name)) is None:
        return None
    return find_offenders(t, Rule(RANGE, 0, 1, None, op, name))


def class_loss(op: str, scores: Tensor, labels: Tensor, ignore_index: int) -> None:
    if (history := _if_early(op, labels)) is None:
        return
    classes = scores.shape[scores.dim() > 1]
    if classes < 2:
        return
    if op == "cross_entropy" and is_readable(scores) and _are_probabilities(scores.detach()):
        _warn_once(history, partial(mistakes.softmax_twice, op, classes))
    # Class-sorted data sets begin with many zeros too, so this is for masks in training.
    is_mask = labels.dim() >= 3 and torch.is_grad_enabled()
    if is_mask and not history.has_real_labels:
        _look_for_lost_classes(history, op, classes, labels, ignore_index)


@shared
def suspecting_safe_losses() -> Iterator[None]:
    with replaced(cross_entropy, "look_for_mistakes", _safe_loss):
        yield


def _safe_loss(op: str, scores: Tensor, target: Tensor, ignore_index: int, is_soft: bool) -> None:
    if not (is_readable(scores) and is_readable(target) and scores.numel()):
        return
    if is_soft:
        probability_targets(op, scores, target)
    else:
        class_loss(op, scores, target, ignore_index)


def _are_probabilities(scores: Tensor) -> bool:
    dim = int(scores.dim() > 1)
    first = scores.movedim(dim, -1)[(0,) * (scores.dim() - 1)]
    return all(
        bool(t.amin() >= 0) and bool(((t.sum(along, dtype=torch.float32) - 1).abs() < _SLACK).all())
        for t, along in ((first, 0), (scores, dim))
    )


def _look_for_lost_classes(
    history: _History, op: str, classes: int, labels: Tensor, ignore_index: int
) -> None:
    if find_offenders(labels, Rule(WHOLE, 0, 0, ignore_index, op, "target")):
        history.has_real_labels = True
        return
    ignored = find_offenders(labels, Rule(WHOLE, 0, 0, None, op, "target"))
    is_sure = history.calls == FIRST_CALLS
    if ignored and ignore_index == _VOID:
        if ignored.count < ignored.numel and (classes == 2 or is_sure):
            _warn_once(history, partial(mistakes.foreground_ignored, op, classes, ignored))
    # Most patches of a volume hold nothing but background.
    elif is_sure and not ignored and not history.warned and labels.dim() == 3:
        _warn_once(history, partial(mistakes.masks_all_zero, op, classes, FIRST_CALLS))


def probability_targets(op: str, scores: Tensor, target: Tensor) -> None:
    if (history := _if_early(op, scores)) is None:
        return
    shape = tuple(scores.shape)
    outside = _outside_unit_interval(op, "target", target)
    is_one_column = shape[len(shape) > 1] == 1
    is_batch_of_labels = len(shape) == 1 and int((target == 1).sum()) > 1
    if outside or is_one_column or is_batch_of_labels:
        _warn_once(history, partial(mistakes.ids_read_as_probabilities, op, shape, outside))
    elif _are_probabilities(scores.detach()):
        _warn_once(history, partial(mistakes.softmax_twice, op, shape[len(shape) > 1]))


def targets_out_of_range(op: str, target: Tensor, weight: Tensor | None) -> None:
    if (history := _if_early(op, target)) is None:
        return
    counted = target if weight is None else target.where(weight != 0, 0)
    if outside := _outside_unit_interval(op, "target", counted):
        _warn_once(history, partial(mistakes.unbounded_loss, op, outside))


def ids_read_as_mask(op: str, name: str, index: Tensor) -> None:
    if (history := _if_early(f"{op} {name}", index)) is None:
        return
    facts = find_offenders(index, Rule(WHOLE, 0, 1, _VOID, op, name))  # 0/255 is a mask as well
    if facts:
        _warn_once(history, partial(mistakes.ids_read_as_mask, op, name, facts))


def too_few_to_draw(op: str, weights: Tensor, draws: int) -> None:
    if (history := _if_early(op, weights)) is None:
        return
    counts = (weights > 0).sum(-1)
    if facts := find_offenders(counts, Rule(RANGE, draws, weights.shape[-1], None, op, "input")):
        _warn_once(history, partial(mistakes.too_few_to_draw, op, draws, facts))


def empty_mean(loss: Tensor, labels: Tensor, counted: Tensor, rule: Rule) -> None:
    """This can befall any batch, so every call is looked at: by its loss, which is one number.

    `counted` is `labels`, or all ignored if their class weights sum to 0.
    """

    def explain(_: Rule, facts: Facts, where: Where) -> None:
        if where.frames in _empty_means or not labels.numel():
            return
        is_empty = facts.nan and describe_values(counted, rule.ignore_index) is None
        if is_empty and find_offenders(labels, rule) is None:
            _empty_means.add(where.frames)
            count = 0 if describe_values(labels, rule.ignore_index) else labels.numel()
            of_batch = Facts(tuple(labels.shape), "int64", facts.device, 0, [], [], ignored=count)
            warn(explain_empty_mean(rule, of_batch, where), where)

    enforce_with_verdict(loss, explained(Rule(FINITE, 0, 0, None, rule.op, "loss"), explain))
