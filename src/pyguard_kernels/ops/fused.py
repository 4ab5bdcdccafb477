"""One description of a fused op, from which all its ways in follow.

A subclass states its operands, options, rules, native calls and torch's form. It gets an autograd
function for eager calls, registered ops with fakes for tracers, and the fallback for the rest.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pyguard_kernels.diagnosis.evidence import Rule
from pyguard_kernels.ops import edits
from pyguard_kernels.runtime import backend, kinds, torch_private
from pyguard_kernels.runtime.accounts import Account
from pyguard_kernels.runtime.ledger import ledger
from pyguard_kernels.runtime.library import define_op
from pyguard_kernels.runtime.pending import note_clean, settle
from pyguard_kernels.runtime.verdicts import Result

Options = TypeVar("Options", bound=tuple[Any, ...])  # a NamedTuple
Operands: TypeAlias = tuple[Any, ...]  # tensors or None; the input comes first
Outputs: TypeAlias = tuple[Tensor, ...]

_MOST_KNOWN_RULES = 256
_SCHEMA_TYPES = {
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
}


class FusedOp(Generic[Options]):
    name: ClassVar[str]  # of its op in torch.ops.pyguard
    operands: ClassVar[str]  # as in a schema
    options: type[Options]
    results: ClassVar[int] = 1  # how many outputs are the caller's
    kept: ClassVar[int] = 0  # and how many more are for the backward pass

    def allocate(self, operands: Operands, options: Options) -> Outputs:
        raise NotImplementedError

    def forward(self, operands: Operands, outputs: Outputs, options: Options) -> Result | None:
        """The native call that fills `outputs`."""
        raise NotImplementedError

    def clear_unwritten(self, operands: Operands, outputs: Outputs) -> None:
        """Zeroes what `forward` may not write. Anyone may read a registered op's outputs."""

    def rules(self, operands: Operands, options: Options) -> Sequence[Rule]:
        """A named tuple with one for each tensor that the native call may blame, in its order."""
        raise NotImplementedError

    def portable(self, operands: Operands, options: Options) -> Outputs:
        """The results from checks and torch's ops, for the calls that the kernels do not take."""
        raise NotImplementedError

    def __init__(self) -> None:
        self._rules: dict[tuple[Any, ...], Sequence[Rule]] = {}
        self._count = self.operands.count("Tensor")
        fields = self.options.__annotations__.items()
        self._options_schema = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in fields)
        outputs = ", ".join(["Tensor"] * (self.results + self.kept))
        self._op = define_op(
            f"{self.name}({self.operands}, {self._options_schema}) -> ({outputs})",
            lambda *args: _unless_single(self._run_registered(*self._split(args))),
            fake=lambda *args: _unless_single(self.allocate(*self._split(args))),
            **self._autograd(),
        )

    def __call__(self, operands: Operands, options: Options) -> Outputs:
        """The results, and perhaps more outputs after them."""
        is_eager = _route(operands)
        if is_eager is not None:
            try:
                outputs = (
                    self._run_eagerly(operands, options)
                    if is_eager
                    else self._op(*operands, *options)
                )
                return (outputs,) if isinstance(outputs, Tensor) else outputs
            except (RuntimeError, ValueError) as error:
                if not _is_unservable(error):
                    raise
        return self.portable(operands, options)

    def known_rules(self, operands: Operands, options: Options) -> Any:
        """`rules`, built once: a CUDA call needs them every time. They may depend on shapes."""
        key = options, operands[0].shape, operands[1].shape
        if (rules := self._rules.get(key)) is None:
            if len(self._rules) >= _MOST_KNOWN_RULES:
                self._rules.clear()
            rules = self._rules[key] = self.rules(operands, options)
        return rules

    def _split(self, arguments: tuple[Any, ...]) -> tuple[Operands, Options]:
        return arguments[: self._count], self.options(*arguments[self._count :])

    def _run(self, operands: Operands, options: Options, is_registered: bool = False) -> Outputs:
        outputs = self.allocate(operands, options)
        if is_registered:
            self.clear_unwritten(operands, outputs)
        if (result := self.forward(operands, outputs, options)) is not None:
            settle(result, self.known_rules(operands, options), labels=operands[1])
        elif ledger.wants_clean_checks:
            note_clean(self.known_rules(operands, options))
        return outputs

    def _run_eagerly(self, operands: Operands, options: Options) -> Any:
        return self._run(operands, options)

    def _run_registered(self, operands: Operands, options: Options) -> Outputs:
        return self._run(operands, options, is_registered=True)

    def _autograd(self) -> dict[str, Any]:
        return {}


class FusedLoss(FusedOp[Options]):
    """The kernels differentiate with respect to the input alone, and only in reverse mode."""

    fingerprints: ClassVar[bool] = False  # whether its backward call has a verdict; see edits.py

    def allocate_gradient(self, operands: Operands, options: Options) -> Tensor:
        return torch.empty_like(operands[0])

    def backward(
        self,
        upstreams: Outputs,
        operands: Operands,
        kept: Outputs,
        options: Options,
        gradient: Tensor,
    ) -> Result | None:
        """The native call that fills `gradient`."""
        raise NotImplementedError

    def rereading(self, options: Options) -> Options:
        """The options under which `backward` reads the input again, and so has a verdict."""
        return options

    def torch_form(self, operands: Operands, options: Options) -> Outputs:
        """The results from torch's ops, with no check. Bad values are left out of the gradient."""
        raise NotImplementedError

    def __init__(self) -> None:
        super().__init__()
        upstreams = ["Tensor upstream", "Tensor other_upstream"][: self.results]
        kept = ["Tensor saved", "Tensor other_saved"][: self.kept]
        parts = [*upstreams, self.operands, *kept, self._options_schema]
        self._backward_op = define_op(
            f"{self.name}_backward({', '.join(parts)}) -> Tensor",
            lambda *args: self._run_backward(*self._split_backward(args), None),
            fake=lambda *args: self.allocate_gradient(*self._split_backward(args)[1::2]),
            raises=False,
        )
        function = type(
            type(self).__name__,
            (torch.autograd.Function,),
            {
                "forward": staticmethod(self._forward_eagerly),
                "backward": staticmethod(self._gradients),
            },
        )
        # Without the preamble for torch.func, which _route has ruled out.
        self._apply = super(torch.autograd.Function, function).apply  # type: ignore[arg-type,misc]

    def _run_eagerly(self, operands: Operands, options: Options) -> Any:
        return self._apply(*operands, options)

    def _forward_eagerly(self, ctx: Any, *arguments: Any) -> Any:
        operands, options = arguments[:-1], arguments[-1]
        outputs = self._run(operands, options)
        kept = outputs[self.results :]
        ctx.save_for_backward(*operands, *kept)
        ctx.options, ctx.argument_count = options, len(arguments)
        ctx.owner = edits.owner_if_unhooked(operands[0], kept[0]) if self.fingerprints else None
        return _unless_single(outputs[: self.results])

    def _run_registered(self, operands: Operands, options: Options) -> Outputs:
        outputs = super()._run_registered(operands, options)
        if self.fingerprints:
            edits.note_originals(operands[0], outputs[self.results])
        return outputs

    def _autograd(self) -> dict[str, Any]:
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            operands, ctx.options = self._split(inputs)
            kept = output[self.results :] if self.kept else ()
            ctx.save_for_backward(*operands, *kept)
            ctx.argument_count, ctx.owner = len(inputs), None
            ctx.mark_non_differentiable(*kept)
            ctx.set_materialize_grads(False)  # or zeros are made for what is kept

        return {"backward": self._gradients, "setup_context": setup_context}

    def _split_backward(
        self, arguments: tuple[Any, ...]
    ) -> tuple[Outputs, Operands, Outputs, Options]:
        operands_end = self.results + self._count
        kept_end = operands_end + self.kept
        return (
            arguments[: self.results],
            arguments[self.results : operands_end],
            arguments[operands_end:kept_end],
            self.options(*arguments[kept_end:]),
        )

    def _run_backward(
        self,
        upstreams: Outputs,
        operands: Operands,
        kept: Outputs,
        options: Options,
        owner: Account | None,
    ) -> Tensor:
        gradient = self.allocate_gradient(operands, options)
        if (result := self.backward(upstreams, operands, kept, options, gradient)) is not None:
            op = self.known_rules(operands, options).target.op
            edits.settle_fingerprint(result, op, owner or edits.owner_of(operands[0], kept[0]))
        return gradient

    def _zero_results(self, operands: Operands, options: Options) -> Outputs:
        return tuple(t.zero_() for t in self.allocate(operands, options)[: self.results])

    def _gradients(self, ctx: Any, *upstreams: Any) -> tuple[Tensor | None, ...]:
        saved, options = ctx.saved_tensors, ctx.options
        operands, kept = saved[: self._count], saved[self._count :]
        upstreams = upstreams[: self.results]
        if upstreams[0] is None or upstreams[-1] is None:
            pairs = zip(upstreams, self._zero_results(operands, options), strict=True)
            upstreams = tuple(zeros if given is None else given for given, zeros in pairs)
        if _needs_torch_backward(upstreams):
            if self.fingerprints and not kinds.is_tracing() and not kinds.is_wrapper(operands[0]):
                with torch_private.no_transforms():  # only for its verdict
                    zeros = self._zero_results(operands, options)
                    self._run_backward(zeros, operands, kept, self.rereading(options), ctx.owner)
            gradient = self._torch_gradient(upstreams, operands, options)
        elif backend.native.is_plain(upstreams[0]) and backend.native.is_plain(upstreams[-1]):
            gradient = self._run_backward(upstreams, operands, kept, options, ctx.owner)
        else:
            if ctx.owner:
                edits.note_originals(operands[0], kept[0], owner=ctx.owner)
            gradient = self._backward_op(*upstreams, *operands, *kept, *options)
        return gradient, *[None] * (ctx.argument_count - 1)

    def _torch_gradient(self, upstreams: Outputs, operands: Operands, options: Options) -> Tensor:
        create_graph, input = torch.is_grad_enabled(), operands[0]
        with torch.enable_grad(), torch.autocast(input.device.type, enabled=False):
            input = input.view_as(input)  # or its hooks would run here, and again in the outer pass
            results = self.torch_form((input, *operands[1:]), options)
        pairs = [
            (t, u.to(t.dtype)) for t, u in zip(results, upstreams, strict=True) if t.requires_grad
        ]
        outputs, gradients = zip(*pairs, strict=True)
        return torch.autograd.grad(outputs, input, gradients, create_graph=create_graph)[0]


def _unless_single(outputs: Outputs) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs


def _route(operands: Operands) -> bool | None:
    """True to call the kernels directly, False to go through torch.ops, None to use torch's ops."""
    input = operands[0]
    if input.numel() == 0 or torch_private.is_in_forward_ad():
        return None
    is_eager = not is_dynamo_compiling() and backend.native.is_plain(input)
    for t in operands[1:]:
        if t is not None:
            if t.requires_grad:
                return None
            is_eager = is_eager and backend.native.is_plain(t)
    if is_eager:
        return True
    if torch_private.are_transforms_active() or any(map(kinds.is_dtensor, operands)):
        return None
    return False if kinds.has_kernels(input.device.type) else None


def _is_unservable(error: Exception) -> bool:
    """Whether the kernels refused a call that the portable form can take."""
    native = backend.native
    if isinstance(error, native.Unserved):
        kinds.warn_unserved(str(error))
    return isinstance(error, (native.Unserved, native.Unreadable, native.TooManyDims))


def _needs_torch_backward(upstreams: Outputs) -> bool:
    """Whether the gradient is to be differentiated again, or is batched by `vmap`."""
    return (
        torch.is_grad_enabled()
        or torch_private.are_transforms_active()
        or any(map(torch_private.is_batched_by_autograd, upstreams))
    )
