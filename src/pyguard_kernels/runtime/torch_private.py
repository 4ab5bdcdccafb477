"""Every private name of torch that the package uses. No other module may spell one.

Each name here has a test of the same name in tests/torch_private/. Plain aliases
cost nothing and Dynamo knows them by identity. Importing this module must not import the compiler,
so whatever lives in `torch._dynamo` or `torch._inductor` is imported inside a function.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import _compile
from torch.autograd import forward_ad, graph
from torch.fx import GraphModule, Node
from torch.nn import Module
from torch.utils.data import dataloader

# What can come between a call and its kernel. csrc/python/tensors.cpp asks the same four.
dispatch_mode_count = torch._C._len_torch_dispatch_stack
is_function_mode_active = torch._C._is_torch_function_mode_enabled
is_jit_tracing = torch._C._is_tracing
are_transforms_active = torch._C._are_functorch_transforms_active

# Blocks in which one of torch's layers is off.
no_torch_function = torch._C.DisableTorchFunction
no_transforms = torch._C._DisableFuncTorch


def is_proxy_tracing() -> bool:
    """Whether `make_fx`, and so `torch.export` or AOTAutograd, is recording ops."""
    proxy = torch._C._TorchDispatchModeKey.PROXY
    return (
        torch._C._get_dispatch_mode(proxy) is not None
        or torch._ops._get_dispatch_mode_pre_dispatch(proxy) is not None
    )


def is_faking() -> bool:
    """Whether ops make fake tensors, as they do while the compiler works out shapes."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


# Tensors.
version_of = attrgetter("_version")
base_of = attrgetter("_base")
broadcast_sizes = torch._C._infer_size
is_batched_by_autograd = torch._C._functorch.is_legacy_batchedtensor


def unwrap_transform(t: torch.Tensor) -> tuple[torch.Tensor, int | None] | None:
    """What one `torch.func` wrapper holds and, for `vmap`, its dimension; None if `t` is bare."""
    functorch = torch._C._functorch
    if not functorch.is_functorch_wrapped_tensor(t):
        return None
    if torch._is_functional_tensor(t):
        torch._sync(t)  # type: ignore[attr-defined]
    dim = functorch.maybe_get_bdim(t) if functorch.is_batchedtensor(t) else None
    return functorch.get_unwrapped(t), dim


def allow_one_more_reduction(placement: Any) -> None:
    """The placement of a lookup in a sharded table holds a mask, which a reduction uses up."""
    if (mask := getattr(placement, "mask_buffer", None)) is not None and mask.data is not None:
        mask.materialize_mask(mask.data)


# Autograd.
current_graph_task = torch._C._current_graph_task_id  # -1 outside a backward pass
next_node_number = torch._C._autograd._get_sequence_nr
number_of_node = methodcaller("_sequence_nr")
ENGINE_CODE = graph._engine_run_backward.__code__
RUN_BACKWARD = "_engine_run_backward"  # in torch.autograd: what `backward` and `grad` come down to
after_backward = torch.autograd.Variable._execution_engine.queue_callback


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


class CheckpointPlace(NamedTuple):
    checkpoint: object  # the same in both passes, and alive as long as its graph
    saved: int  # how many tensors this pass has saved so far
    is_recomputing: bool


def place_in_checkpoint() -> CheckpointPlace | None:
    """Where this thread is in the non-reentrant checkpoint that takes what is saved, if any."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint":
        return None
    pack = inspect.unwrap(hooks[0])
    cells = zip(pack.__code__.co_freevars, pack.__closure__, strict=True)
    known = {name: cell.cell_contents for name, cell in cells}
    if "frame" in known:
        return CheckpointPlace(known["frame"], len(known["frame"].weak_holders), False)
    frame = known["target_frame_ref"]()
    return CheckpointPlace(frame, frame.recomp_counter[known["gid"]], True)


def is_inside_custom_function() -> bool:
    """Its `forward` runs with gradients off, and unlike `no_grad` with forward mode off too."""
    return not torch._C._is_fwd_grad_enabled()


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


# The dispatcher.
has_own_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
has_any_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key
schema_of = torch._C._get_schema
# The first key that an op meets if a mode is on, or if a tensor has `__torch_dispatch__`. The ops
# that those call in turn, such as the compiler's decompositions, do not meet it.
ABOVE_AUTOGRAD = "PythonTLSSnapshot"

# Modules.
MODULE_CALL_CODE = Module._wrapped_call_impl.__code__
legacy_reduction = torch.nn._reduction.legacy_get_string
buffers_of = attrgetter("_buffers")
transient_buffers_of = attrgetter("_non_persistent_buffers_set")
children_of = attrgetter("_modules")


def is_replica(module: Module) -> bool:
    """Whether `DataParallel` made it."""
    return "_is_replica" in vars(module)


def uncompiled(module: Module) -> Module:
    """What `torch.compile` wrapped, or the module itself."""
    return getattr(module, "_orig_mod", module)


# The compiler. Unlike `torch.compiler.disable`, `untraced` imports it only on the first call.
untraced: Callable[[Callable[..., Any]], Callable[..., Any]] = _compile._disable_dynamo


def never_compile(code: CodeType, callees: bool = True) -> None:
    """`torch.compiler.disable` without the cost of its wrapper."""
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(
        code, frames._FrameExecStrategy(skip, skip if callees else default)
    )


# True inside a compiled function, between its graphs.
compiler_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback


def is_running_compiled_code() -> bool:
    """Whether a function that Dynamo compiled, or the backward pass of one, is being run."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not is_compiled_frame(frame):
        frame = frame.f_back
    node = torch._C._current_autograd_node()
    return frame is not None or type(node).__name__ == "CompiledFunctionBackward"


def graph_caller_code() -> CodeType:
    """That of the wrapper through which a compiled function calls each of its graphs."""
    code: CodeType = torch.compiler.disable(lambda: None).__code__
    return code


def is_compiled_frame(frame: FrameType | None) -> bool:
    """Whether it runs the bytecode that Dynamo wrote for a function."""
    from torch._dynamo.utils import orig_code_map

    return frame is not None and frame.f_code in orig_code_map


def may_be_the_compilers(module: Module) -> bool:
    """Whether it is of a kind in which the compiler keeps its graphs."""
    return type(module).__module__.startswith(("torch.fx.", "torch._dynamo."))


def on_entering_compiled_code(choose: Callable[[Any], Any]) -> None:
    """From now on `choose` is given each compiled function's callback, and returns the one to use.

    Dynamo calls that with (frame, ...) to compile a frame for which it has no code cached.
    """
    from torch._dynamo import eval_frame

    from_stance = eval_frame._callback_from_stance

    def chosen(callback: Any) -> Any:
        callback = from_stance(callback)
        return choose(callback) if callback else callback

    eval_frame._callback_from_stance = chosen


INNER_BACKEND = "_torchdynamo_orig_backend"  # cached code is kept apart by the end of this chain


def with_room_beside(frame: Any, is_own: Callable[[Any], bool]) -> AbstractContextManager[Any]:
    """Code that is cached for other backends does not count towards the limit on recompiles."""
    from torch._dynamo import config, eval_frame

    entries = eval_frame._debug_get_cache_entry_list(frame.f_code)
    others = sum(not is_own(entry.backend) for entry in entries)
    return config.patch(recompile_limit=config.recompile_limit + others)  # type: ignore[no-any-return]


def around_backends(compile: Callable[[GraphModule, Callable[[], Any]], Any]) -> None:
    """From now on `compile` is given each graph that Dynamo makes, and the call of its backend."""
    from torch._dynamo.output_graph import OutputGraph

    call = OutputGraph.call_user_compiler

    def call_user_compiler(output: OutputGraph, graph: GraphModule, *rest: Any) -> Any:
        if output.export:
            return call(output, graph, *rest)
        return compile(graph, lambda: call(output, graph, *rest))

    OutputGraph.call_user_compiler = call_user_compiler  # type: ignore[method-assign,assignment]


# Dynamo names a graph's input after its source: L_model_modules_norm_buffers_running_mean_.
BUFFER_INPUT = "_buffers_"
PARAMETER_INPUT = "_parameters_"


def nodes_by_line(graph: GraphModule) -> dict[int, Node]:
    """The node that each line of `graph.forward` runs."""
    assert graph.code  # a lazy module writes it now
    nodes, first = list(graph.graph.nodes), graph.forward.__code__.co_firstlineno
    places = (graph._lineno_map or {}).items()
    return {first + line: nodes[place] for line, place in places if place is not None}


# Data loaders.
MAKE_ITERATOR = "_get_iterator"  # the method of DataLoader


def being_fetched() -> tuple[Any, bool]:
    """For a loader's `collate_fn` to call: what the sampler drew, and whether that is a batch."""
    names = sys._getframe(2).f_locals
    return names.get("possibly_batched_index"), getattr(names.get("self"), "auto_collation", False)


def iterator_maker(
    wrap: Callable[[Any], Any], unwrapper: Callable[[Any], Callable[[Any, bool], Any]]
) -> Callable[[Any], Any]:
    """A stand-in for `MAKE_ITERATOR`, which leaves the loader itself as it is.

    Its iterators collate with `wrap(collate_fn)`, in their workers too. They yield what
    `unwrapper(dataset)` makes of the result and of whether it is the first of a pass.
    """

    def wrapping(base: Any) -> Any:
        def set_collate(self: Any, collate: Any) -> None:
            self.wrapped, self.unwrap = wrap(collate), unwrapper(self._dataset)

        def next_data(self: Any) -> Any:
            return self.unwrap(base._next_data(self), self._num_yielded == 0)

        collate = property(attrgetter("wrapped"), set_collate)
        return type(base.__name__, (base,), {"_collate_fn": collate, "_next_data": next_data})

    alone = wrapping(dataloader._SingleProcessDataLoaderIter)
    with_workers = wrapping(dataloader._MultiProcessingDataLoaderIter)

    def make(loader: Any) -> Any:
        if not loader.num_workers:
            return alone(loader)
        loader.check_worker_number_rationality()
        return with_workers(loader)

    return make


# Devices and scalers.
def has_cuda_context(device: int) -> bool:
    return bool(torch._C._cuda_hasPrimaryContext(device))  # type: ignore[attr-defined]


def is_mid_step(scaler: torch.amp.GradScaler) -> bool:
    """Whether an enabled scaler has unscaled or stepped since its last `update`."""
    return bool(scaler._per_optimizer_states)


def overflow_found(scaler: torch.amp.GradScaler, optimizer: object) -> bool | None:
    """What `unscale_` found in the optimizer's gradients; None if it has yet to look."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    flags = state["found_inf_per_device"].values() if state else ()
    return any(flag.item() for flag in flags) if flags else None


# Distributions.
class Refusal(NamedTuple):
    distribution: Any
    name: str
    constraint: Any
    checked: torch.Tensor
    given: torch.Tensor  # `checked`, or what the constructor normalised to get that


def refusal_in(frame: FrameType) -> Refusal | None:
    """What a frame of `Distribution` that is about to raise has refused, if it is a value."""
    known = frame.f_locals
    if "valid" not in known or not isinstance(checked := known.get("value"), torch.Tensor):
        return None
    if "support" in known:
        support = known["support"]
        if not support.event_dim:
            checked = checked.expand_as(known["valid"])
        return Refusal(known["self"], "value", support, checked, checked)
    given, caller = checked, frame.f_back
    if caller and caller.f_code is torch.distributions.Categorical.__init__.__code__:
        given = caller.f_locals[known["param"]]
    return Refusal(known["self"], known["param"], known["constraint"], checked, given)


# Following a program's ops.
def has_gradient_hooks(t: torch.Tensor) -> bool:
    return bool(t._backward_hooks)


def has_step_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks)


def set_lowest_function_mode(mode: Any, is_on: bool) -> bool:
    """Puts `mode` on this thread's stack or takes it off, and tells whether it was on.

    Every `with` block pops the top, so it goes beneath them. Only `set_default_device` pops the
    bottom, and only its mode has an `old_device`.
    """
    stack = [
        torch._C._get_function_stack_at(at) for at in range(torch._C._len_torch_function_stack())
    ]
    was_on = any(each is mode for each in stack)
    if was_on != is_on:
        for _ in stack:
            torch._C._pop_torch_function_stack()
        stack = [each for each in stack if each is not mode]
        if is_on:
            stack.insert(int(bool(stack) and hasattr(stack[0], "old_device")), mode)
        for each in stack:
            torch._C._push_on_torch_function_stack(each)
    return was_on


def around_compiled_calls(notify: Callable[[FrameType, bool], None]) -> None:
    """From now on `notify` is called before and after each call of a compiled function.

    It is given the frame of that call and, before it, whether Dynamo will be on.
    """
    from torch._dynamo import eval_frame

    set_callback = eval_frame._maybe_set_eval_frame

    def notifying(callback: Any) -> Any:
        if (call := sys._getframe(1)).f_code.co_name == "compile_wrapper":
            notify(call, callback is not None)
        return set_callback(callback)

    never_compile(notifying.__code__)
    eval_frame._maybe_set_eval_frame = notifying
