"""Torch's private names for tensors, modes, transforms and the dispatcher."""

import contextlib
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from pyguard_kernels.runtime import torch_private as private
from tests.torch_private.helpers import answer_inside


def test_dispatch_mode_count():
    with FlopCounterMode(display=False):
        assert private.dispatch_mode_count() == 1
    assert private.dispatch_mode_count() == 0


def test_is_function_mode_active():
    with torch.device("cpu"):
        assert private.is_function_mode_active()
    assert not private.is_function_mode_active()


@pytest.mark.filterwarnings("ignore")
def test_is_jit_tracing():
    trace = torch.jit._trace.trace  # torch 2.16 has the tracer, but not its public name
    assert answer_inside(trace, private.is_jit_tracing) and not private.is_jit_tracing()


def test_are_transforms_active():
    assert answer_inside(lambda f, x: torch.vmap(f)(x), private.are_transforms_active)
    assert not private.are_transforms_active()


def test_no_torch_function():
    class Marked(torch.Tensor):
        pass

    t = torch.ones(1).as_subclass(Marked)
    with private.no_torch_function():
        assert type(t + 1) is torch.Tensor
    assert type(t + 1) is Marked


def test_no_transforms():
    def is_wrapped(block):
        with block():
            return private.unwrap_transform(torch.ones(1)) is not None

    for block, expected in (contextlib.nullcontext, True), (private.no_transforms, False):
        assert (
            answer_inside(lambda f, x: torch.func.grad(f)(x), lambda b=block: is_wrapped(b))
            is expected
        )


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_is_proxy_tracing(pre_dispatch):
    assert answer_inside(
        lambda f, x: make_fx(f, pre_dispatch=pre_dispatch)(x), private.is_proxy_tracing
    )
    assert not private.is_proxy_tracing()


def test_version_of():
    t = torch.ones(1)
    assert private.version_of(t) < private.version_of(t.add_(1))


def test_base_of():
    t = torch.ones(2, 2)
    assert private.base_of(t) is None and private.base_of(t.view(-1)) is t


def test_broadcast_sizes():
    assert private.broadcast_sizes(torch.Size([2, 1]), torch.Size([3])) == (2, 3)
    with pytest.raises(RuntimeError):
        private.broadcast_sizes(torch.Size([2]), torch.Size([3]))


def test_unwrap_transform():
    x, seen = torch.zeros(2, 3), []
    torch.vmap(lambda t: seen.append(private.unwrap_transform(t)) or t, in_dims=1)(x)
    assert (seen[0][0].shape, seen[0][1]) == ((2, 3), 1) and private.unwrap_transform(x) is None

    def edits_a_view(t):
        t[0].add_(1)
        seen.append(private.unwrap_transform(t))
        return t

    torch.func.functionalize(edits_a_view)(x.clone())
    assert (seen[1][0].sum(), seen[1][1]) == (3, None)


def test_allow_one_more_reduction():
    from torch.distributed.tensor import Partial

    (masked,) = [kind() for kind in Partial.__subclasses__() if "Mask" in kind.__name__]
    masked.mask_buffer.materialize_mask(torch.ones(1))
    private.allow_one_more_reduction(masked)
    masked.mask_buffer.release_mask()
    assert masked.mask_buffer.data is not None


def test_has_own_kernel():
    assert private.has_own_kernel("aten::one_hot", "CompositeImplicitAutograd")
    assert not private.has_own_kernel("aten::embedding", "CompositeImplicitAutograd")


def test_has_any_kernel():
    assert private.has_any_kernel("aten::embedding", "CPU")
    assert not private.has_any_kernel("aten::_cudnn_ctc_loss", "CPU")


def test_schema_of():
    assert private.schema_of("aten::gather", "out").is_mutable
    assert not private.schema_of("aten::gather", "").is_mutable


def test_above_autograd():
    seen, x = [], torch.ones(1, requires_grad=True)
    kernel = torch.library.get_kernel("aten::tan", private.ABOVE_AUTOGRAD)

    def tan(keys, t):
        seen.append((t * 2).requires_grad)
        return kernel.call_boxed(keys, t)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("tan", tan, private.ABOVE_AUTOGRAD, with_keyset=True)
        x.tan()
        assert "tan" in make_fx(lambda t: t.sin(), {torch.ops.aten.sin.default: torch.tan})(x).code
        assert not seen
        make_fx(lambda t: t.tan())(x)
    assert seen == [True]


def test_has_cuda_context():
    if torch.cuda.is_available():
        assert private.has_cuda_context(torch.ones(1, device="cuda").device.index)
    else:  # only a CUDA build defines it, but every build lists it for Dynamo
        listed = (Path(torch.__file__).parent / "_dynamo" / "trace_rules.py").read_text()
        assert f'"torch._C.{private.has_cuda_context.__code__.co_names[-1]}"' in listed


def test_is_faking():
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        assert private.is_faking()
    with FlopCounterMode(display=False):
        assert not private.is_faking()


def test_set_lowest_function_mode():
    seen = []

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(self)
            return function(*args, **(kwargs or {}))

    ours, theirs = Noting(), Noting()
    with torch.device("cpu"), theirs:
        assert not private.set_lowest_function_mode(ours, True)
        torch.ones(1)
    torch.ones(1)
    torch.set_default_device("cpu")
    for is_on in False, True:
        private.set_lowest_function_mode(ours, is_on)
    torch.set_default_device(None)
    assert private.set_lowest_function_mode(ours, False)
    torch.ones(1)
    assert seen[:3] == [theirs, ours, ours] and not private.is_function_mode_active()
