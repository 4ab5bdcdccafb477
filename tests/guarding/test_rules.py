"""Every overload in the table, on seeded random arguments, against unguarded CPU torch."""

import contextlib
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import pyguard_kernels as pg
from pyguard_kernels.guarding.call import Pending
from pyguard_kernels.guarding.overrides import keys_of
from pyguard_kernels.guarding.table import TABLE
from tests.guarding.samples import SAMPLERS, Sampler

pytestmark = [
    pytest.mark.filterwarnings("ignore::pyguard_kernels.GuardWarning"),
    pytest.mark.filterwarnings("ignore:.*(deprecated|beta|was resized)"),
]

ROWS = {name: row for row in TABLE for name in row.overloads}
OVERLOADS = [name for name in ROWS if name.partition(".")[0] in SAMPLERS]
_DIFFERENTIABLE = ("self", "weight", "log_probs", "src", "source", "data")
_NO_DERIVATIVE = ("scatter.reduce", "scatter.value_reduce", "scatter_.reduce", "scatter_.value_r")


class Trial:
    def __init__(self, name, seed):
        packet, _, overload = name.partition(".")
        self.name = name
        self.op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        torch.manual_seed(seed)
        self.sample = SAMPLERS[packet](Sampler(seed), packet)

    def run(self, device="cpu", backward=False):
        """The results, then the gradients, then the arguments as the op left them."""
        arguments = self._arguments(device)
        leaves = self._require_gradients(arguments) if backward else []
        torch.manual_seed(0)
        results = [t for t in tree_leaves(self.op(**arguments)) if t is not None][:1]
        if leaves and results and results[0].requires_grad:
            results += torch.autograd.grad(results[0].sum(), leaves, materialize_grads=True)
        return results

    def _arguments(self, device):
        arguments = {}
        for formal in self.op._schema.arguments:
            if formal.is_out:
                dtype = torch.int64 if self.name.startswith("multinomial") else torch.float32
                arguments[formal.name] = torch.empty(self.sample.get("out_shape", 0), dtype=dtype)
            elif formal.name in self.sample:
                arguments[formal.name] = _as_type(self.sample[formal.name], str(formal.type))
        return tree_map_only(torch.Tensor, lambda t: t.to(device, copy=True), arguments)

    def _require_gradients(self, arguments):
        unsupported = (*_NO_DERIVATIVE, "embedding_renorm_", "_embedding_bag_forward", "_grouped")
        if self.name.startswith(unsupported) or any(a.is_out for a in self.op._schema.arguments):
            return []
        is_loss = "target" in arguments
        names = [name for name in _DIFFERENTIABLE if not (is_loss and name == "weight")]
        leaves = []
        for name in names:
            if isinstance(t := arguments.get(name), torch.Tensor) and t.is_floating_point():
                leaves.append(t.requires_grad_())
                arguments[name] = t.clone()
        return leaves

    def verdict(self):
        """The class of error that the sample calls for, or None."""
        if "is_bad" in self.sample:
            return RuntimeError if self.sample["is_bad"] else None
        try:
            self.run()
        except (RuntimeError, IndexError) as error:
            return type(error)
        return None


def _as_type(value, formal):
    if formal == "Tensor":
        return torch.as_tensor(value)
    if isinstance(value, torch.Tensor) and formal in ("List[int]", "float"):
        return value.tolist() if formal == "List[int]" else 0.0
    return value


def _assert_identical(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


def _is_degenerate(trial):
    """Torch refuses some empty tensors itself, on the host, whatever the values."""
    return any(isinstance(t, torch.Tensor) and not t.numel() for t in tree_leaves(trial.sample))


def test_every_op_in_the_table_is_sampled_or_tested_elsewhere():
    unsampled = {name.partition(".")[0] for name in ROWS.keys() - set(OVERLOADS)}
    assert unsampled == {
        "binary_cross_entropy_with_logits",  # it only warns
        *("embedding_dense_backward", "masked_scatter_backward", "multi_margin_loss_backward"),
        "binary_cross_entropy_backward",
        *("_cudnn_ctc_loss", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"),  # CUDA only
    }
    assert all(keys_of(name) for name in OVERLOADS)


@pytest.mark.parametrize("name", OVERLOADS)
def test_raises_exactly_when_cpu_torch_does(name):
    outcomes = set()
    for seed in range(80):
        trial = Trial(name, seed)
        verdict = trial.verdict()
        if verdict is None:
            expected = trial.run(backward=not _is_degenerate(trial))
            with pg.guard():
                _assert_identical(trial.run(backward=not _is_degenerate(trial)), expected)
        else:
            with pg.guard(), pytest.raises(verdict) as caught:
                trial.run()
            assert isinstance(caught.value, pg.GuardError) or _is_degenerate(trial), seed
        outcomes.add(verdict is None)
    assert outcomes == {True, False}


def _report_on_cpu(trial):
    try:
        with pg.guard():
            trial.run()
    except pg.GuardError as error:
        return error.report
    return None


def _trials(name, count):
    return (trial for seed in range(count) if not _is_degenerate(trial := Trial(name, seed)))


def _assert_deferral_changes_nothing(name, block, device="cpu", count=25):
    for trial in _trials(name, count):
        report = _report_on_cpu(trial)
        if report is None:
            expected = trial.run(device, backward=True)
            with pg.guard(), block():
                results = trial.run(device, backward=True)
            if device == "cpu":  # CUDA's atomics, and its writes to one place, have no fixed order
                _assert_identical(results, expected)
        else:
            # A bad value that got to a kernel, forward or backward, would raise torch's own error.
            with pytest.raises(pg.GuardError) as caught, pg.guard(), block():
                trial.run(device, backward=True)
            assert repr(caught.value.report) == repr(report)  # NaN is not equal to itself
            yield caught.value


@pytest.mark.parametrize("name", OVERLOADS)
def test_a_pending_verdict_gives_the_same_results_and_reports(name, emulator):
    assert list(_assert_deferral_changes_nothing(name, pg.deferred, count=12))


@pytest.mark.parametrize("name", OVERLOADS)
def test_a_failure_held_for_other_ranks_lets_forward_and_backward_finish(name):
    finished = []

    @contextlib.contextmanager
    def held():
        finished.append(False)
        with pg.deferred(all_ranks=True):
            yield
            finished[-1] = True

    assert list(_assert_deferral_changes_nothing(name, held))
    assert all(finished) == (ROWS[name].pending is not Pending.RAISES)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("block", [contextlib.nullcontext, pg.deferred])
@pytest.mark.parametrize("name", [name for name in OVERLOADS if name != "_grouped_mm"])
def test_cuda_gives_the_cpu_reports_and_its_context_survives(name, block):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert list(_assert_deferral_changes_nothing(name, block, "cuda"))
    torch.cuda.synchronize()
