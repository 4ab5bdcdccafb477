"""Each private name of torch still does what the package needs, and is spelled in one module."""

import ast
import contextlib
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._dynamo import eval_frame
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.output_graph import OutputGraph
from torch._functorch.aot_autograd import make_boxed_func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from pyguard_kernels.runtime import torch_private as private
from tests.helpers import ROOT

MODULE = Path(private.__file__)
SOURCES = sorted(MODULE.parent.parent.rglob("*.py"))
PYTHONS_OWN = {"_getframe", "_exit", "_replace", "_asdict", "_fields", "_make", "_native"}
# These take an attribute's name as a string.
BY_NAME = {"getattr", "setattr", "hasattr", "delattr", "replaced", "attrgetter", "methodcaller"}


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            if ast.unparse(node.value) == "self":
                yield node.attr
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


def names_used(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if not ast.unparse(node.value).endswith("aten"):  # an op is public by its schema
                yield node.attr
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                yield from f"{getattr(node, 'module', '')}.{alias.name}".split(".")
        elif isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] in BY_NAME:
            yield from (arg.value for arg in node.args if isinstance(arg, ast.Constant))
        elif isinstance(node, ast.Compare) and isinstance(node.left, ast.Constant):
            yield node.left.value  # "name" in vars(x)


def foreign_names(source):
    """The private names that a module uses and does not define."""
    tree = ast.parse(source)
    return {*filter(is_private, names_used(tree))} - {*names_defined(tree)} - PYTHONS_OWN


def test_no_other_module_spells_a_private_name():
    others = [path for path in SOURCES if path != MODULE]
    found = {str(path): names for path in others if (names := foreign_names(path.read_text()))}
    assert not found, f"move these to {MODULE.name}"


@pytest.mark.parametrize(
    "source",
    [
        "torch._C.DisableTorchFunction",
        "from torch._dynamo import config",
        "from torch.autograd.graph import _engine_run_backward",
        "import torch._inductor.config",
        "t._version",
        "module._call_impl = other",
        "getattr(model, '_orig_mod', model)",
        "'_is_replica' in vars(module)",
    ],
)
def test_the_search_finds_each_spelling(source):
    assert foreign_names(source)


def test_what_the_extension_looks_up_is_here_too():
    binding = "".join(path.read_text() for path in (ROOT / "csrc" / "python").glob("*.cpp"))
    looked_up = {name for name in re.findall(r'"(_[a-z]\w+)"', binding) if name in vars(torch._C)}
    assert looked_up <= {getattr(value, "__name__", "") for value in vars(private).values()}


def test_every_name_has_a_test():
    body = ast.parse(MODULE.read_text()).body
    names = [node.name for node in body if isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    names += [node.target.id for node in body if isinstance(node, ast.AnnAssign)]
    names += [node.targets[0].id for node in body if isinstance(node, ast.Assign)]
    assert [n for n in names if not is_private(n) and f"test_{n.lower()}" not in globals()] == []


def answer_inside(run, question):
    """What `question()` gives inside a function that `run(function, x)` calls."""
    answers = []
    run(lambda x: answers.append(question()) or x.sum(), torch.ones(2))
    return answers[0]


def in_backward(function, x):
    x.requires_grad_().register_hook(lambda gradient: function(gradient).expand(2))
    x.sum().backward()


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
    assert answer_inside(torch.jit.trace, private.is_jit_tracing) and not private.is_jit_tracing()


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


@pytest.mark.parametrize("is_batched", [False, True])
def test_is_batched_by_autograd(is_batched):
    x, seen = torch.ones(2, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda gradient: seen.append(private.is_batched_by_autograd(gradient)))
    upstream = torch.eye(2) if is_batched else torch.ones(2)
    torch.autograd.grad(y, x, upstream, is_grads_batched=is_batched)
    assert seen == [is_batched]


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


def test_current_graph_task():
    assert answer_inside(in_backward, private.current_graph_task) >= 0
    assert private.current_graph_task() == -1


def test_next_node_number():
    before = private.next_node_number()
    torch.ones(1, requires_grad=True).sin()
    assert private.next_node_number() == before + 1


def test_number_of_node():
    number = private.next_node_number()
    assert private.number_of_node(torch.ones(1, requires_grad=True).sin().grad_fn) == number


def test_engine_code():
    x, callers = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: callers.append(sys._getframe(1).f_code))
    x.sin().backward()
    assert callers == [private.ENGINE_CODE]


def test_is_in_forward_ad():
    with forward_ad.dual_level():
        assert private.is_in_forward_ad()
    assert not private.is_in_forward_ad()


def test_has_own_kernel():
    assert private.has_own_kernel("aten::one_hot", "CompositeImplicitAutograd")
    assert not private.has_own_kernel("aten::embedding", "CompositeImplicitAutograd")


def test_has_any_kernel():
    assert private.has_any_kernel("aten::embedding", "CPU")
    assert not private.has_any_kernel("aten::_cudnn_ctc_loss", "CPU")


def test_schema_of():
    assert private.schema_of("aten::gather", "out").is_mutable
    assert not private.schema_of("aten::gather", "").is_mutable


def test_module_call_code():
    class Caller(nn.Module):
        def forward(self):
            return sys._getframe(2)

    module = Caller()
    frame = module()
    assert frame.f_code is private.MODULE_CALL_CODE and frame.f_locals["self"] is module


def test_legacy_reduction():
    with pytest.warns(UserWarning, match="deprecated"):
        assert private.legacy_reduction(False, None) == "sum"


def test_is_replica():
    module = nn.Identity()
    assert private.is_replica(module._replicate_for_data_parallel())
    assert not private.is_replica(module)


def test_has_saved_tensor_hooks():
    assert not private.has_saved_tensor_hooks()
    with torch.autograd.graph.save_on_cpu():
        assert private.has_saved_tensor_hooks()


def test_uncompiled():
    module = nn.Identity()
    assert private.uncompiled(torch.compile(module, backend="eager")) is module
    assert private.uncompiled(module) is module


def test_untraced():
    ask = private.untraced(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: x + ask(), backend="eager")(torch.zeros(())) == 0


def test_never_compile():
    def adds_one_if_compiled(x):
        return x + torch.compiler.is_dynamo_compiling()

    private.never_compile(adds_one_if_compiled.__code__)
    assert torch.compile(adds_one_if_compiled, backend="eager")(torch.zeros(())) == 0


def test_never_compile_can_spare_the_callees():
    def callee(x):
        return x + torch.compiler.is_dynamo_compiling()

    def caller(x):
        return callee(x) + 2 * torch.compiler.is_dynamo_compiling()

    private.never_compile(caller.__code__, callees=False)
    assert torch.compile(caller, backend="eager")(torch.zeros(())) == 1


def test_compiler_callback():
    def program(x):
        return private.compiler_callback()

    private.never_compile(program.__code__, callees=False)
    assert torch.compile(program, backend="eager")(torch.ones(1)) and not program(None)


def test_is_running_compiled_code():
    answers, ask = [], private.is_running_compiled_code

    def compiler(graph, _):
        return make_boxed_func(lambda *inputs: answers.append(ask()) or graph(*inputs))

    program = torch.compile(lambda x: x.sin(), backend=aot_autograd(fw_compiler=compiler))
    program(torch.ones((), requires_grad=True)).backward()
    assert answers == [True, True] and not ask()


def test_may_be_the_compilers():
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)(torch.ones(1))
    assert private.may_be_the_compilers(graphs[0]) and not private.may_be_the_compilers(nn.ReLU())


@pytest.fixture
def hooks_undone(monkeypatch):
    for owner, name in (eval_frame, "_callback_from_stance"), (OutputGraph, "call_user_compiler"):
        monkeypatch.setattr(owner, name, getattr(owner, name))


def test_on_entering_compiled_code(hooks_undone):
    program = torch.compile(lambda x: x + torch.compiler.is_dynamo_compiling(), backend="eager")
    assert program(torch.zeros(())) == 1
    private.on_entering_compiled_code(lambda callback: None)
    assert program(torch.zeros(())) == 0


def compiled_for_each_of(backends, around=lambda frame: contextlib.nullcontext()):
    """How many graphs one function gets, if its callback names each backend in turn."""
    graphs = []

    def choose(callback):
        def compile_frame(frame, *rest):
            with around(frame):
                return callback(frame, *rest)

        setattr(compile_frame, private.INNER_BACKEND, backend)
        return compile_frame

    torch.compiler.reset()
    private.on_entering_compiled_code(choose)
    program = torch.compile(lambda x: x + 1, backend=lambda g, _: graphs.append(g) or g)
    for backend in backends:  # noqa: B007 (`choose` reads it)
        program(torch.ones(1))
    return len(graphs)


def test_inner_backend(hooks_undone):
    assert compiled_for_each_of([abs, min, abs, min]) == 2


def test_with_room_beside(hooks_undone):
    def around(frame):
        return private.with_room_beside(frame, lambda backend: backend is max)

    with torch._dynamo.config.patch(recompile_limit=1):
        assert compiled_for_each_of([abs, min, max, any], around) == 3


def test_around_backends(hooks_undone):
    def negating(graph, backend):
        compiled = backend()
        return lambda *inputs: [-t for t in compiled(*inputs)]

    private.around_backends(negating)
    assert torch.compile(lambda x: x + 1, backend="eager")(torch.ones(())) == -2
    exported = torch._dynamo.export(lambda x: x + 1)(torch.ones(())).graph_module
    assert exported(torch.ones(())) == 2


def test_nodes_by_line():
    graph = torch.fx.symbolic_trace(lambda x: x.sin()[5].cos())
    with pytest.raises(IndexError) as caught:
        graph.forward(torch.ones(2))
    assert private.nodes_by_line(graph)[caught.tb.tb_next.tb_lineno].name == "getitem"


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


def test_make_iterator(monkeypatch):
    monkeypatch.setattr(DataLoader, private.MAKE_ITERATOR, lambda loader: iter("ab"))
    assert list(DataLoader([1])) == ["a", "b"]


def test_being_fetched():
    def collate(samples):
        return private.being_fetched()

    options = {"sampler": [2, 0], "collate_fn": collate}
    assert list(DataLoader("abc", 2, **options)) == [([2, 0], True)]
    assert list(DataLoader("abc", None, **options)) == [(2, False), (0, False)]


@pytest.mark.parametrize("workers", [0, 1])
def test_iterator_maker(workers):
    make = private.iterator_maker(
        lambda collate: lambda samples: collate(samples) + "!",
        lambda dataset: lambda batch, is_first: (dataset, batch, is_first),
    )
    loader = DataLoader("abc", 2, collate_fn="".join, num_workers=workers)
    assert list(make(loader)) == [("abc", "ab!", True), ("abc", "c!", False)]


def test_has_cuda_context():
    if torch.cuda.is_available():
        assert private.has_cuda_context(torch.ones(1, device="cuda").device.index)
    else:  # only a CUDA build defines it, but every build lists it for Dynamo
        listed = (Path(torch.__file__).parent / "_dynamo" / "trace_rules.py").read_text()
        assert f'"torch._C.{private.has_cuda_context.__code__.co_names[-1]}"' in listed


def test_is_mid_step():
    scaler, weight = torch.amp.GradScaler("cpu"), torch.ones((), requires_grad=True)
    scaler.scale(weight * 2).backward()
    assert not private.is_mid_step(scaler)
    scaler.unscale_(torch.optim.SGD([weight]))
    assert private.is_mid_step(scaler)
    scaler.update()
    assert not private.is_mid_step(scaler)


def test_is_faking():
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        assert private.is_faking()
    with FlopCounterMode(display=False):
        assert not private.is_faking()


def test_run_backward(monkeypatch):
    calls, x = [], torch.ones((), requires_grad=True)
    monkeypatch.setattr(
        torch.autograd, private.RUN_BACKWARD, lambda *args, **kw: calls.append((args, kw)) or (x,)
    )
    x.exp().backward(inputs=[x], create_graph=True)
    torch.autograd.grad(x.exp(), x)
    seen = [(args[3], args[4][0] is x, options["accumulate_grad"]) for args, options in calls]
    assert seen == [(True, True, True), (False, True, False)]


def test_after_backward():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: private.after_backward(lambda: seen.append(x.grad.item())))
    (x * 2).backward()
    assert seen == [2]


def test_is_inside_custom_function():
    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * private.is_inside_custom_function()

    with torch.no_grad():
        assert Asking.apply(torch.ones(())) == 1 and not private.is_inside_custom_function()


def test_buffers_of():
    norm = nn.BatchNorm1d(2)
    private.buffers_of(norm)["running_mean"] = other = torch.ones(2)
    assert norm.running_mean is other


def test_transient_buffers_of():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    assert private.transient_buffers_of(norm) == {"cache"}


def test_children_of():
    child = nn.Tanh()
    assert private.children_of(nn.Sequential(child)) == {"0": child}


@pytest.mark.parametrize("gradient", [1.0, torch.inf])
def test_overflow_found(gradient):
    weight, scaler = nn.Parameter(torch.ones(())), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight], 1)
    scaler.scale(weight * gradient).backward()
    assert private.overflow_found(scaler, optimizer) is None and not private.is_mid_step(scaler)
    scaler.unscale_(optimizer)
    assert private.overflow_found(scaler, optimizer) is (gradient != 1)


def inputs_named(marker):
    model, found = nn.Sequential(nn.BatchNorm1d(2)), []

    def backend(graph, inputs):
        nodes = graph.graph.find_nodes(op="placeholder")
        found.extend(id(t) for node, t in zip(nodes, inputs, strict=True) if marker in node.target)
        return graph

    torch.compile(lambda x: model(x), backend=backend)(torch.ones(2, 2))
    return model, set(found)


def test_buffer_input():
    model, found = inputs_named(private.BUFFER_INPUT)
    assert found == {*map(id, model.buffers())}


def test_parameter_input():
    model, found = inputs_named(private.PARAMETER_INPUT)
    assert found == {*map(id, model.parameters())}


@pytest.fixture
def refusals(monkeypatch):
    seen = []

    def error(message):
        seen.append(private.refusal_in(sys._getframe(1)))
        return ValueError(message)

    monkeypatch.setattr(torch.distributions.distribution, "ValueError", error, raising=False)
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    return seen


def test_refusal(refusals):
    logits = torch.full((2,), -torch.inf)
    with pytest.raises(ValueError):
        torch.distributions.Categorical(logits=logits)
    (refusal,) = refusals
    assert refusal.name == "logits" and refusal.given is logits and refusal.checked.isnan().all()


def test_refusal_in(refusals):
    for value in torch.tensor([-1.0, 1]), torch.ones(3):
        with pytest.raises(ValueError):
            torch.distributions.Exponential(torch.ones(2)).log_prob(value)
    assert refusals[0].constraint is torch.distributions.constraints.nonnegative
    assert refusals[0].checked[0] == -1 and refusals[1] is None


def test_has_step_hooks():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    assert not private.has_step_hooks(optimizer)
    optimizer.register_step_pre_hook(print)
    assert private.has_step_hooks(optimizer)


def test_has_gradient_hooks():
    t = torch.ones(1, requires_grad=True)
    assert not private.has_gradient_hooks(t)
    t.register_hook(torch.nan_to_num)
    assert private.has_gradient_hooks(t)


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


@pytest.mark.slow
def test_around_compiled_calls(monkeypatch):
    monkeypatch.setattr(eval_frame, "_maybe_set_eval_frame", eval_frame._maybe_set_eval_frame)
    seen = []
    private.around_compiled_calls(lambda *call: seen.append(call))
    torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(1))
    assert [compiles for _, compiles in seen] == [True, False] and seen[0][0] is seen[1][0]
