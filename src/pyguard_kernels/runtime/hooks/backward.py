"""Makes `backward()` a sync point, so that an error comes from the micro-batch that caused it.

At its end the forward pass's verdicts have long arrived, and the GPU still has work. The wrapper
runs on the caller's thread after the engine has finished, so DDP and FSDP complete their pass.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from pyguard_kernels.diagnosis.evidence import Facts
from pyguard_kernels.diagnosis.report import GuardError
from pyguard_kernels.diagnosis.training import explain_loss
from pyguard_kernels.runtime import (
    attribution,
    gradients,
    kinds,
    omissions,
    recovery,
    sync_points,
    torch_private,
)
from pyguard_kernels.runtime.accounts import Account, Mode
from pyguard_kernels.runtime.failures import Failures, warn
from pyguard_kernels.runtime.hooks.patches import Function, Patch, Patches
from pyguard_kernels.runtime.ledger import ledger
from pyguard_kernels.runtime.site import locate

_warned_at: set[object] = set()


def forget_warnings() -> None:
    _warned_at.clear()


def _nodes_from(roots: Sequence[Node]) -> Iterator[Node]:
    seen, nodes = {*roots}, [*roots]
    for node in nodes:
        yield node
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)


class _Pass:
    """One call of the engine by the program itself."""

    def __init__(self, outputs: Sequence[Any], inputs: Sequence[Any], accumulates: bool) -> None:
        self.account: Account = ledger.current()
        self._outputs, self._inputs, self._accumulates = outputs, inputs, accumulates
        nodes = (t.grad_fn if isinstance(t, Tensor) else t.node for t in outputs)
        self.roots = [node for node in nodes if node is not None]

    def run(self, engine: Function, is_last: bool) -> Any:
        """`is_last` is false for a derivative that is itself part of the forward pass."""
        account, progress = self.account, self.account.progress
        account.is_accumulating = self._accumulates
        losses, progress.scaled_losses = progress.scaled_losses, []
        if ledger.guards and self._accumulates and not losses:
            losses = gradients.scan_losses(self._outputs)
        try:
            self._begin()
            result = self._run_engine(engine)
        except BaseException:
            ledger.disregard(losses)
            raise
        progress.has_backward |= self._accumulates
        try:
            bad_loss = gradients.first_bad(losses)
            if bad_loss and account.mode is Mode.SKIPPING:
                self._fail_bad_gradients(bad_loss)
        finally:  # if the context has died, the report of what killed it comes first
            if account.mode is not Mode.AT_ONCE:
                self._end(is_last)
        progress.bad_loss = progress.bad_loss or bad_loss
        if bad_loss and account.mode is not Mode.SKIPPING and not account.failures:
            where = locate()
            if where.frames not in _warned_at:
                _warned_at.add(where.frames)
                warn(explain_loss(bad_loss, where), where)
        return result

    def _fail_bad_gradients(self, loss: Facts) -> None:
        """The program may move the weights by them, or clean them, before any optimizer step."""
        account = self.account
        ledger.gather(account)
        if account.failures.count == account.failures.mended and not account.failures.crash:
            places = {id(p): i for i, p in enumerate(recovery.parameters_of_batch(account))}
            leaves = sorted(self._leaves(), key=lambda leaf: places.get(id(leaf), len(places)))
            if bad := gradients.first_bad_gradient(leaves):
                account.failures.add(gradients.report_gradient("backward", leaves, *bad, loss))

    def _run_engine(self, engine: Function) -> Any:
        account = self.account
        try:
            with ledger.running_backward(account, self.roots):
                return engine()
        except Exception as error:
            if account.mode is not Mode.AT_ONCE:
                ledger.gather(account)
                if account.failures or isinstance(error, GuardError):
                    self._discard()
            raise

    def _begin(self) -> None:
        account, progress = self.account, self.account.progress
        account.trains = True
        account.failures.extend(account.lent)
        account.lent = Failures()
        if account.skipper:
            omissions.before_backward(account, self._reaches)
            attribution.before_backward(account, self._reaches)
        if spoiled := progress.spoiled:
            if not spoiled.nodes or not self._reaches([spoiled.nodes]):
                progress.spoiled = None
            elif account.mode >= Mode.ALL_RANKS and spoiled.is_whole_step:
                spoiled.optimizers.clear()
            elif not account.failures:
                account.failures.extend(spoiled.failures)
        if account.mode is Mode.AT_ONCE:
            sync_points.raise_own(account)
        elif account.mode is Mode.DEFERRED and ledger.has_unread() and self._adds_to_a_sum():
            # Nothing could take a bad gradient out of it again, so the verdicts come first.
            ledger.gather(account)
            sync_points.raise_own(account, is_certain=True)

    def _reaches(self, ranges: Iterable[range]) -> bool:
        """Whether the pass runs a node whose number is in one of them."""
        numbers = [*map(torch_private.number_of_node, _nodes_from(self.roots))]
        return any(number in nodes for nodes in ranges for number in numbers)

    def _adds_to_a_sum(self) -> bool:
        return any(leaf.grad is not None for leaf in self._leaves())

    def _end(self, is_last: bool) -> None:
        account = self.account
        ledger.gather(account)
        if account.failures.crash:
            sync_points.raise_own(account)
        elif account.failures and account.mode is Mode.DEFERRED:
            self._discard()
            sync_points.raise_own(account, is_certain=True)
        elif account.failures.count > account.failures.mended:
            # The optimizer step will undo it all. This is for an update or a checkpoint before it.
            account.failures.mended = account.failures.count
            recovery.zero_gradients(leaves := [*self._leaves()])
            if account.skipper:
                omissions.note_zeroed(account, leaves)
            recovery.restore_buffers(account, is_certain=True)
        if is_last and account.mode is not Mode.ALL_RANKS:
            recovery.end_batch(account)
        if is_last and account.mode is Mode.DEFERRED:
            account.expect_update_by_hand(not account.progress.has_optimizer)

    def _leaves(self) -> Iterator[Tensor]:
        """The tensors whose `grad` this pass adds to."""
        if not self._accumulates:
            return
        if self._inputs:
            yield from (t for t in self._inputs if isinstance(t, Tensor) and t.is_leaf)
            return
        yield from (t for t in self._outputs if isinstance(t, Tensor) and t.is_leaf)
        for node in _nodes_from(self.roots):
            if type(node).__name__ == "AccumulateGrad":
                yield node.variable  # type: ignore[attr-defined]

    def _discard(self) -> None:
        recovery.discard_gradients(self._leaves())
        if self._accumulates and not self._inputs:  # FSDP and checkpoints hide some from the graph
            recovery.discard_gradients(recovery.parameters_of_batch(self.account))


def _as_sync_point(engine: Function) -> Function:
    def run_backward(outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        is_unreal = kinds.is_tracing() or torch_private.is_faking()
        if not patches.is_on or is_unreal or kinds.is_capturing():
            return engine(outputs, *args, **kwargs)
        _, _, creates_graph, inputs = args[:4]
        accumulates = kwargs.get("accumulate_grad", False)
        this = _Pass(outputs, inputs, accumulates)
        if torch_private.current_graph_task() >= 0 or torch_private.are_transforms_active():
            with ledger.running_backward(this.account, this.roots):
                return engine(outputs, *args, **kwargs)
        return this.run(lambda: engine(outputs, *args, **kwargs), accumulates or not creates_graph)

    torch_private.never_compile(run_backward.__code__)  # a compiled function may call backward
    return run_backward


patches = Patches(lambda: [Patch(torch.autograd, torch_private.RUN_BACKWARD, _as_sync_point)])
