"""Whatever the caller does and catches, and whenever reports arrive, a bad batch leaves no trace.

Two threads each train a model under deferred checks. Each has a twin that is trained by plain torch
on the good batches alone, and the two must agree bit for bit after every action.
"""

import contextlib
import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)
from torch import nn

import pyguard_kernels as pg
from pyguard_kernels.guarding import suspicions
from pyguard_kernels.runtime.checked import already_checked


class Average(nn.Module):
    """Assigns its buffer anew, where batch norm updates its own in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
        return x


class Run:
    def __init__(self, model, is_scaled):
        self.model, self.optimizer = model, torch.optim.Adam(model.parameters(), 0.01)
        self.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2, enabled=is_scaled)

    def gradients(self):
        return [p.grad for p in self.model.parameters()]

    def state(self):
        """Read without `state_dict`, which mends."""
        tensors = [*self.model.parameters(), *self.model.buffers(), *self.gradients()]
        return tensors, self.optimizer.state_dict()["state"], self.scaler.state_dict()

    def step(self, unscales):
        if self.gradients()[0] is not None:
            if unscales:
                self.scaler.unscale_(self.optimizer)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        self.optimizer.zero_grad()

    def update_by_hand(self):
        with torch.no_grad():
            for p in self.model.parameters():
                if p.grad is not None:
                    p -= 0.01 * p.grad
        self.model.zero_grad()


class Worker:
    def __init__(self, kind, is_scaled, seed):
        self.thread, self.blocks, self.kind = ThreadPoolExecutor(1), [], kind
        self.data = torch.Generator().manual_seed(seed)
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), Average(), nn.Linear(3, 3))
        self.run, self.twin = Run(model, is_scaled), Run(copy.deepcopy(model), is_scaled)
        self.on_thread(self.open)

    def on_thread(self, action):
        return self.thread.submit(action).result()

    def open(self):
        watch = lambda: pg.watch(self.run.model)  # noqa: E731
        blocks = {"deferred": pg.deferred, "guard": lambda: pg.guard(deferred=True), "watch": watch}
        self.blocks.append(contextlib.ExitStack())
        self.blocks[-1].enter_context(blocks[self.kind]())

    def batch(self, fault, value):
        x, labels = torch.randn(4, 3, generator=self.data), torch.tensor([0, 1, 2, 0])
        if fault == "label":
            labels[1] = value
        elif fault == "pixel":
            x[0, 0] = torch.nan
        return x, labels

    def loss(self, model, x, labels):
        is_torchs = self.kind == "guard" and x.isfinite().all()
        return (F.cross_entropy if is_torchs else pg.safe_cross_entropy)(model(x), labels)


class Training(RuleBasedStateMachine):
    emulator = None
    which = st.integers(0, 1)
    faults = st.sampled_from(["label", "pixel"])

    def __init__(self):
        super().__init__()
        self.workers, self.serial = [], 100

    @initialize(
        kinds=st.lists(st.sampled_from(["deferred", "guard", "watch"]), min_size=2, max_size=2),
        is_scaled=st.booleans(),
    )
    def start(self, kinds, is_scaled):
        self.workers = [Worker(kind, is_scaled, seed) for seed, kind in enumerate(kinds)]
        self.twins = ThreadPoolExecutor(1)

    def on_twin(self, action):
        def flushed():
            with pg.deferred():
                already_checked(action)

        self.twins.submit(flushed).result()

    def forward(self, worker, fault):
        """Returns the loss, and what its report must show."""
        self.serial += 1
        x, labels = worker.batch(fault, self.serial)
        loss = worker.on_thread(lambda: worker.loss(worker.run.model, x, labels))
        if fault is None:
            twin = worker.twin
            self.on_twin(lambda: twin.scaler.scale(worker.loss(twin.model, x, labels)).backward())
        return loss, f"= {self.serial}" if fault == "label" else "NaN"

    def backward(self, worker, loss):
        worker.on_thread(lambda: worker.run.scaler.scale(loss).backward())

    @rule(which=which, fault=st.none() | faults, arrives=st.booleans(), interleaves=st.booleans())
    def micro_batch(self, which, fault, arrives, interleaves):
        worker = self.workers[which]
        loss, shown = self.forward(worker, fault)
        if arrives:
            self.emulator.catch_up()
        if interleaves:  # the other thread reaches every kind of sync point first
            self.micro_batch(1 - which, None, arrives, interleaves=False)
            self.step(1 - which, unscales=False)
            self.flush(1 - which)
        with pytest.raises(pg.GuardError, match=shown) if fault else contextlib.nullcontext():
            self.backward(worker, loss)

    @rule(which=which, fault=faults, tries_backward=st.booleans())
    def caught_before_backward(self, which, fault, tries_backward):
        worker = self.workers[which]
        loss, shown = self.forward(worker, fault)
        with pytest.raises(pg.GuardError, match=shown):
            worker.on_thread(pg.flush)
        if tries_backward:
            with pytest.raises(pg.GuardError, match=shown):
                self.backward(worker, loss)

    @rule(which=which, fault=faults)
    def another_exception_leaves_an_inner_block(self, which, fault):
        worker = self.workers[which]
        worker.on_thread(worker.open)
        loss, shown = self.forward(worker, fault)

        def leave():
            with contextlib.suppress(KeyError), worker.blocks.pop():
                raise KeyError

        worker.on_thread(leave)
        with pytest.raises(pg.GuardError, match=shown):
            self.backward(worker, loss)

    @rule(which=which, fault=faults)
    def checkpoint_while_a_failure_is_pending(self, which, fault):
        worker, file = self.workers[which], io.BytesIO()
        loss, shown = self.forward(worker, fault)
        worker.on_thread(lambda: torch.save(worker.run.model.state_dict(), file))
        file.seek(0)
        assert_same(dict(torch.load(file)), dict(worker.twin.model.state_dict()))
        with pytest.raises(pg.GuardError, match=shown):
            self.backward(worker, loss)

    @rule(which=which, unscales=st.booleans())
    def step(self, which, unscales):
        worker = self.workers[which]
        worker.on_thread(lambda: worker.run.step(unscales))
        self.on_twin(lambda: worker.twin.step(unscales))

    @rule(which=which)
    def update_by_hand(self, which):
        worker = self.workers[which]
        worker.on_thread(worker.run.update_by_hand)
        worker.twin.update_by_hand()

    @rule(which=which)
    def flush(self, which):
        self.workers[which].on_thread(pg.flush)

    @rule(which=which, opens=st.booleans())
    def nest(self, which, opens):
        worker = self.workers[which]
        if not opens:
            worker.on_thread(worker.blocks.pop().close)
        if opens or not worker.blocks:
            worker.on_thread(worker.open)

    @invariant()
    def equals_a_run_without_the_bad_batches(self):
        for worker in self.workers:
            assert_same(worker.run.state(), worker.twin.state())

    def teardown(self):
        for worker in self.workers:
            while worker.blocks:
                worker.on_thread(worker.blocks.pop().close)
            worker.thread.shutdown()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_bad_batch_leaves_no_trace(emulator, monkeypatch):
    monkeypatch.setattr(suspicions, "FIRST_CALLS", 0)
    monkeypatch.setattr(Training, "emulator", emulator)
    examples = settings().max_examples // 3
    run_state_machine_as_test(
        Training, settings=settings(max_examples=examples, stateful_step_count=20)
    )
