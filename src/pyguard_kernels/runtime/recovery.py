"""Undoes what a failed batch did to buffers, gradients and scalers."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.runtime import gradients, shards, torch_private
from pyguard_kernels.runtime.accounts import Account, Attempt, Mode, Progress, Spoiled
from pyguard_kernels.runtime.buffers import Snapshots, Span
from pyguard_kernels.runtime.failures import Failures
from pyguard_kernels.runtime.ledger import ledger


def _snapshots(account: Account) -> list[Snapshots]:
    """A helper may have run the forward pass."""
    return [each.progress.buffers for each in (*ledger.helpers_of(account), account)]


def parameters_of(spans: Iterable[Span]) -> list[Tensor]:
    return [p for span in spans for module in span.modules() for p in module.parameters()]


def parameters_of_batch(account: Account) -> list[Tensor]:
    return parameters_of(snapshots.batch for snapshots in _snapshots(account))


def discard_gradients(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


def zero_gradients(parameters: Iterable[Tensor]) -> None:
    """For a failure that only this rank knows of: it must still join the others' collectives.

    They are -0.0, which scaling and clipping keep, so that `is_cleared` can tell them apart.
    """
    with torch.no_grad():
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.zero_().neg_()


def is_cleared(parameter: Tensor) -> bool:
    """Whether the program has cleared a gradient since `zero_gradients`."""
    if (gradient := shards.local(parameter.grad)) is None:
        return True
    is_plain = gradient.layout is torch.strided and gradient.is_floating_point()
    return is_plain and not bool(gradient.any() | gradient.signbit().any())


def end_batch(account: Account) -> None:
    for snapshots in _snapshots(account):
        snapshots.batch.is_over = True
    account.progress.first_node = torch_private.next_node_number()


def end_step(account: Account) -> None:
    end_batch(account)
    for snapshots in _snapshots(account):
        snapshots.batch, snapshots.step = Span(), Span()
    progress = account.progress
    progress.has_backward, progress.bad_loss = False, None
    progress.first_node_of_step = progress.first_node
    progress.omitting.attempt, progress.omitting.zeroed = Attempt(), {}


def restore_buffers(account: Account, is_certain: bool = False) -> None:
    """A failure between two micro-batches may be of either. The last is undone only on evidence."""
    for snapshots in _snapshots(account):
        batch = snapshots.batch
        if is_certain or not batch.is_over or batch.has_turned_nonfinite():
            batch.restore()


def restore_nonfinite_buffers(account: Account) -> None:
    """After a loss that is not finite, which has failed no check."""
    for snapshots in _snapshots(account):
        if snapshots.step.has_turned_nonfinite():
            snapshots.step.restore()


def spoiled_buffer(account: Account) -> Report | None:
    """Of one that this step made NaN or +Inf. No gradient shows that, if the program itself left
    the batch out, or if a variance overflowed."""
    copies = [copy for each in _snapshots(account) for copy in each.step.copies.values()]
    unbounded = account.progress.unbounded
    while buffers := tuple(t for copy in copies for t in copy.floats() if t not in unbounded):
        if (bad := gradients.ListScan(buffers).first_bad()) is None:
            break
        buffer, facts = buffers[bad[0]], bad[1]
        if (facts.nan or facts.positive_inf) and any(copy.had_finite(buffer) for copy in copies):
            return gradients.report_buffer(buffer, facts)
        unbounded[buffer] = True
    return None


def fail_spoiled_buffers(account: Account) -> None:
    """For a checkpoint, or the end of a skipping block, that comes before the optimizer step."""
    if account.skipper and not account.failures.crash and (report := spoiled_buffer(account)):
        if not account.failures:
            account.failures.add(report)
        restore_nonfinite_buffers(account)


def undo_batch(account: Account, failures: Failures, is_certain: bool = False) -> None:
    """The step's other micro-batches are kept, unless its gradients have been unscaled."""
    if _reset_scalers(account.progress):
        undo_step(account, failures)
    elif account.mode is not Mode.AT_ONCE:
        restore_buffers(account, is_certain)
        _remember(account, failures, is_whole_step=False)
        end_batch(account)


def undo_since_agreement(account: Account, failures: Failures) -> None:
    """Backward has already mixed the failing rank's gradients into every other's."""
    has_gradients = account.progress.has_backward
    if has_gradients:
        discard_gradients(parameters_of(snapshots.step for snapshots in _snapshots(account)))
    undo_batch(account, failures)
    if has_gradients and (spoiled := account.progress.spoiled):
        spoiled.is_whole_step = True


def undo_step(account: Account, failures: Failures) -> None:
    _reset_scalers(account.progress)
    if account.mode is Mode.AT_ONCE:
        account.progress.bad_loss = None
        return
    for snapshots in _snapshots(account):
        snapshots.step.restore()
        discard_gradients(parameters_of([snapshots.step]))
    _remember(account, failures, is_whole_step=True)
    end_step(account)


def _remember(account: Account, failures: Failures, is_whole_step: bool) -> None:
    progress = account.progress
    first = progress.first_node
    if progress.spoiled and progress.spoiled.nodes:
        first = progress.spoiled.nodes.start
    nodes = range(first, torch_private.next_node_number())
    progress.spoiled, progress.is_suspect = Spoiled(failures, nodes, is_whole_step), True


def _reset_scalers(progress: Progress) -> bool:
    """A scaler that believes it has unscaled would apply the next gradients still scaled."""
    unscaled = [scaler for scaler in progress.scalers if torch_private.is_mid_step(scaler)]
    for scaler in unscaled:
        scaler.update(scaler.get_scale())
    progress.idle_scalers |= progress.scalers
    return bool(unscaled)
