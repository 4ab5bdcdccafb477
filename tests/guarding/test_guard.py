"""Switching the guard on and off, its errors, and torch's other machinery under it."""

import pickle
import threading
import warnings
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pyguard_kernels as pg
from pyguard_kernels.guarding import call, errors
from pyguard_kernels.guarding.rules import segments

LOGITS, GOOD, BAD = torch.randn(3, 4), torch.tensor([0, 3, 1]), torch.tensor([0, 4, 1])


def is_guarded():
    with pytest.raises(IndexError) as caught:
        F.cross_entropy(LOGITS, BAD)
    return isinstance(caught.value, pg.GuardError)


def test_it_is_on_only_inside_its_blocks():
    with pg.guard():
        with pg.guard():
            assert is_guarded()
        assert is_guarded()
    assert not is_guarded()


def test_enable_and_disable_can_be_rerun():
    pg.disable()
    for deferred in (True, False, True):
        pg.enable(deferred=deferred)
        assert is_guarded()
    with pg.guard():
        pg.disable()
        assert is_guarded()
    pg.disable()
    assert not is_guarded()


def test_a_flag_that_is_not_a_bool_is_refused():
    with pytest.raises(TypeError, match="deferred must be True or False"):
        pg.enable(nn.Linear(1, 1))


def test_other_threads_are_guarded_and_may_run_while_it_switches():
    stop, seen = threading.Event(), set()

    def work():
        while not stop.is_set():
            seen.add(is_guarded())

    with pg.guard():
        worker = threading.Thread(target=work)
        worker.start()
        while not seen:
            stop.wait(0.001)
    for _ in range(200):
        with pg.guard():
            pass
    stop.set()
    worker.join()
    assert True in seen


def test_the_error_is_torchs_class_too_and_pickles():
    with pg.guard(), pytest.raises(IndexError) as caught:
        LOGITS[BAD]
    copy = pickle.loads(pickle.dumps(caught.value))
    assert type(copy) is type(caught.value) and copy.report == caught.value.report
    assert isinstance(type(copy)("rebuilt from its text"), pg.GuardError)
    with pg.guard(), pytest.raises(ValueError, match="batch of 3") as caught:
        F.cross_entropy(LOGITS, GOOD[:2])
    assert isinstance(caught.value, pg.GuardError)


@pytest.mark.parametrize(
    "op", [lambda: LOGITS[BAD], lambda: F.cross_entropy(LOGITS, GOOD[:2])], ids=["index", "shape"]
)
def test_the_same_except_clause_takes_the_error(op):
    def handler():
        try:
            op()
        except RuntimeError:
            return RuntimeError
        except (IndexError, ValueError):
            return "the later clause"

    with pg.guard():
        guarded = handler()
    assert guarded == handler() == "the later clause"


DENORMAL = torch.tensor([1e-45])
WITH_DENORMALS = {
    "a row of zeros": lambda t: torch.multinomial(torch.zeros(3), 1),
    "a row of denormals": lambda t: torch.multinomial(DENORMAL, 1),
    "a negative weight": lambda t: torch.multinomial(torch.cat([t, torch.ones(1)]), 1),
    "bernoulli": torch.bernoulli,
    "poisson": torch.poisson,
    "normal": lambda t: torch.normal(0.0, t),
    "binary_cross_entropy": lambda t: F.binary_cross_entropy(t, t),
}


@pytest.mark.parametrize("flush", [False, True])
@pytest.mark.parametrize("op", WITH_DENORMALS)
def test_a_denormal_is_what_torch_takes_it_for(op, flush):
    def refusal(negative=-DENORMAL):
        torch.set_flush_denormal(flush)
        try:
            WITH_DENORMALS[op](negative)
        except RuntimeError as error:
            return type(error)
        finally:
            torch.set_flush_denormal(False)

    with pg.guard():
        guarded = refusal()
    assert guarded is (refusal() and pg.GuardError)


def test_a_bad_op_in_place_writes_nothing(device):
    t = torch.zeros(4, device=device)
    with pg.guard(), pytest.raises(pg.GuardError, match=r"^index_put_: "):
        t[BAD.to(device)] = torch.ones(len(BAD), device=device)
    assert not t.any()


def test_the_message_names_the_module_and_the_users_line():
    embeddings = nn.Sequential(OrderedDict(position_embeddings=nn.Embedding(4, 2)))
    model = nn.Sequential(OrderedDict(encoder=nn.Sequential(OrderedDict(embeddings=embeddings))))
    with pg.guard(), pytest.raises(pg.GuardError) as caught:
        model(BAD)
    text = str(caught.value)
    assert "encoder.embeddings.position_embeddings (Embedding in Sequential)" in text
    assert "in test_the_message_names_the_module_and_the_users_line\n      model(BAD)" in text


def _fails_as_a_dead_context(*args):
    raise RuntimeError("CUDA error: device-side assert triggered")


def test_a_dead_context_met_by_a_check_is_named(monkeypatch):
    monkeypatch.setattr(call, "enforce_with_verdict", _fails_as_a_dead_context)
    with pg.guard(), pytest.raises(pg.GuardError, match=r"(?s)^index: .*already dead.*Restart"):
        LOGITS[GOOD[:1]]


def test_a_dead_context_is_named_on_entry(monkeypatch):
    monkeypatch.setattr(errors.torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(errors.torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda index: True, raising=False)
    monkeypatch.setattr(errors.torch.cuda, "is_current_stream_capturing", _fails_as_a_dead_context)
    with pytest.raises(pg.GuardError, match=r"(?s)already dead.*Restart"):
        pg.enable()


def test_groups_must_be_aligned_where_cuda_needs_it(monkeypatch):
    monkeypatch.setattr(segments, "_uses_tma", lambda *_: True)
    rows, experts = torch.ones(32, 8).bfloat16(), torch.ones(2, 8, 8).bfloat16()
    offs = torch.tensor([12, 32], dtype=torch.int32)
    with pg.guard():
        assert torch._grouped_mm(rows, experts, offs).shape == (32, 8)
        with pytest.raises(pg.GuardError, match=r"offs\[0\] = 12 is not a multiple of 8"):
            torch._grouped_mm(rows.T.contiguous(), rows, offs)


class _Tagged(torch.Tensor):
    pass


def _under(context):
    def run(logits, labels):
        with context():
            return F.cross_entropy(logits, labels)

    return run


WAYS = {
    "inference_mode": _under(torch.inference_mode),
    "autocast": _under(lambda: torch.autocast("cpu")),
    "dispatch mode": _under(lambda: FlopCounterMode(display=False)),
    "subclass": lambda x, y: F.cross_entropy(x.as_subclass(_Tagged), y.as_subclass(_Tagged)),
    "grad": torch.func.grad(F.cross_entropy),
    "vmap": torch.func.vmap(F.cross_entropy),
    "hessian": torch.func.hessian(F.cross_entropy),
    "checkpoint": lambda x, y: checkpoint(F.cross_entropy, x, y, use_reentrant=False),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_an_op_is_checked_and_unchanged(way):
    expected = WAYS[way](LOGITS, GOOD)
    with pg.guard():
        assert torch.equal(WAYS[way](LOGITS, GOOD), expected)
        with pytest.raises(pg.GuardError, match="1 of 3"):
            WAYS[way](LOGITS, BAD)


def test_tensors_without_values_pass():
    with pg.guard():
        assert F.cross_entropy(LOGITS.to("meta"), BAD.to("meta")).is_meta
        with FakeTensorMode() as mode:
            assert F.one_hot(mode.from_tensor(BAD), 4).shape == (3, 4)


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_a_trace_records_no_trace_of_it(mode):
    def program(logits, labels):
        return F.cross_entropy(logits[labels % 3], labels)

    expected = make_fx(program, tracing_mode=mode)(LOGITS, GOOD).code
    with pg.guard():
        assert make_fx(program, tracing_mode=mode)(LOGITS, GOOD).code == expected


def test_an_op_in_a_custom_backward_is_checked():
    class Lookup(torch.autograd.Function):
        forward = staticmethod(lambda ctx, t: t.clone())
        backward = staticmethod(lambda ctx, gradient: gradient[BAD])

    with pg.guard(), pytest.raises(pg.GuardError, match=r"^index: "):
        Lookup.apply(torch.ones(3, requires_grad=True)).sum().backward()


def test_the_transformer_fast_path_is_untouched():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*nested tensors")
        expected = model(x, src_key_padding_mask=padding)
        with pg.guard(), pg.watch(model):
            assert torch.equal(model(x, src_key_padding_mask=padding), expected)
