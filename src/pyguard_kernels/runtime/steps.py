"""Decides whether an optimizer step may change the weights."""

from collections.abc import Callable
from typing import Any

from torch.amp.grad_scaler import GradScaler

from pyguard_kernels.diagnosis.report import Report
from pyguard_kernels.runtime import (
    attribution,
    gradients,
    kinds,
    omissions,
    recovery,
    torch_private,
)
from pyguard_kernels.runtime.accounts import Account, Mode
from pyguard_kernels.runtime.failures import Failures
from pyguard_kernels.runtime.ledger import ledger
from pyguard_kernels.runtime.ranks import gather_from_ranks

# The scale halves at each bad step. This far down, it is not what overflows.
_HOPELESS_SCALE = 2.0**-14

# Every rank gets a bad gradient from the one that made it. The report nearest the cause is shown.
_CHECK, _LOSS, _GRADIENT = range(3)
_OMITTED = -1  # of a batch that the loop left out, and that is no part of the step

# Each is given the optimizer when its gradients are final, and may add to the thread's failures.
other_checks: list[Callable[[Any], None]] = []


def can_back_off(scaler: GradScaler) -> bool:
    return scaler.get_scale() > _HOPELESS_SCALE


def may_step(optimizer: Any, scaler: GradScaler | None = None) -> bool:
    """Raises, or gives False with the optimizer's gradients gone, if the step met a failure."""
    if kinds.is_tracing() or torch_private.is_faking():
        return True
    account = ledger.current()
    if kinds.is_capturing():
        _refuse_capture(account)
        return True
    progress, parameters = account.progress, gradients.parameters_of(optimizer)
    account.trains = progress.has_optimizer = True
    account.expect_update_by_hand(False)
    spoiled = progress.spoiled
    is_spoiled = spoiled and spoiled.is_whole_step and id(optimizer) not in spoiled.optimizers
    if is_spoiled:
        recovery.discard_gradients(parameters)
    failures = _failures_of_step(account, optimizer, scaler)
    if failures.crash:
        raise failures.as_error()
    if failures:
        recovery.undo_step(account, failures)
        if account.mode is not Mode.AT_ONCE:
            recovery.discard_gradients(parameters)
    if account.skipper:
        attribution.after_step(account, bool(failures))
    if progress.spoiled and (failures or is_spoiled):
        progress.spoiled.optimizers.add(id(optimizer))
    if failures and not account.skipper:
        raise failures.as_error()
    # An optimizer inside another finds no gradient after the outer one's were dropped.
    if account.skipper and (failures or any(p.grad is not None for p in parameters)):
        account.skipper.saw_step(optimizer, failures.as_guard_error() if failures else None)
    if failures or is_spoiled:
        return False
    progress.is_suspect = False
    if scaler:
        progress.idle_scalers.discard(scaler)
    recovery.end_step(account)
    return True


def _failures_of_step(account: Account, optimizer: Any, scaler: GradScaler | None) -> Failures:
    # A fused optimizer that is handed `found_inf` skips the step by itself, on the device.
    is_handled = scaler is None and getattr(optimizer, "found_inf", None) is not None
    looks = (ledger.guards or account.progress.is_suspect) and not is_handled
    ledger.gather(account)
    for check in [*other_checks]:
        check(optimizer)
    if account.skipper:
        attribution.before_step(account)
    omitted = omissions.before_step(account) if account.skipper else []
    failures = account.take_failures()
    failures.extend(account.lent)
    account.lent = Failures()
    found = [(_CHECK, report) for report in failures.reports]
    if looks and not failures and (report := _bad_gradient(account, optimizer, scaler)):
        found = [(_LOSS if account.progress.bad_loss else _GRADIENT, report)]
    elif looks and not failures and account.skipper:
        found = [(_LOSS, report)] if (report := recovery.spoiled_buffer(account)) else []
    if account.mode >= Mode.ALL_RANKS:
        found = gather_from_ranks(found + [(_OMITTED, report) for report in omitted])
    for distance, report in found:
        if distance == _OMITTED and account.skipper:
            account.skipper.saw_omission(report, is_agreed=True)
    found = [(distance, report) for distance, report in found if distance != _OMITTED]
    nearest = min((distance for distance, _ in found), default=_CHECK)
    reports = [report for distance, report in found if distance == nearest]
    shown = Failures(unlisted=failures.unlisted, crash=failures.crash)
    shown.extend(Failures(reports if nearest == _CHECK else reports[:1]))
    return shown


def _bad_gradient(account: Account, optimizer: Any, scaler: GradScaler | None) -> Report | None:
    parameters = gradients.parameters_of(optimizer)
    bad = gradients.first_bad_gradient(parameters)
    if bad is None:
        return None
    loss = account.progress.bad_loss
    if scaler and torch_private.overflow_found(scaler, optimizer) is not False:
        # The scaler will skip the step. But no scale cures a bad loss, or what it did to buffers.
        if loss:
            recovery.restore_nonfinite_buffers(account)
        if not (loss and account.skipper) and can_back_off(scaler):
            return None
    return gradients.report_gradient("optimizer step", parameters, *bad, loss)


def _refuse_capture(account: Account) -> None:
    if account.mode is not Mode.AT_ONCE or ledger.has_captured_checks():
        raise RuntimeError(
            "pyguard: an optimizer step cannot be captured in a CUDA graph beside checks, because "
            "a replay would change the weights before a failure could be read\n"
            "  help: capture the forward and backward passes, and call step() after each replay."
        )
