"""What `watch` has to do about each of torch's functions. One that is not listed is checked."""

import enum
import inspect
from collections.abc import Callable
from typing import Any


class Kind(enum.Enum):
    COMPUTES = enum.auto()  # it can make a NaN or an Inf
    LOOKS = enum.auto()  # it gives a view, or no float tensor
    COPIES = enum.auto()  # it can only pass on what it is given
    SELECTS = enum.auto()  # likewise, and it is how a program discards a NaN
    CASTS = enum.auto()  # it computes if it changes the dtype
    CONSUMES = enum.auto()  # a model's NaN that gets here leaves no trace to follow
    REFUSES = enum.auto()  # torch would raise or assert for a NaN
    DIFFERENTIATES = enum.auto()


_NAMES = {
    Kind.LOOKS: """get set size dim numel stride len hash iter repr is_contiguous is_floating_point
        is_complex is_inference data_ptr element_size storage_offset untyped_storage get_device
        view view_as transpose t permute movedim squeeze unsqueeze expand expand_as narrow select
        split chunk unbind unflatten detach requires_grad register_hook retain_grad as_strided
        broadcast_tensors eq ne lt le gt ge all any bool arange tensor as_tensor empty empty_like
        new_empty zeros zeros_like new_zeros ones ones_like new_ones rand rand_like randn randn_like
        randint zero uniform set_grad_enabled record_function_enter_new record_function_exit""",
    Kind.COPIES: """reshape reshape_as flatten contiguous clone copy cpu cuda pin_memory cat concat
        concatenate stack repeat repeat_interleave tile flip roll pad neg abs relu relu6 leaky_relu
        tanh sigmoid dropout dropout2d dropout3d max_pool1d max_pool2d max_pool3d interpolate
        pixel_shuffle unfold triu tril""",
    Kind.SELECTS: """where nan_to_num masked_fill masked_select masked_scatter getitem setitem
        index_put index_fill index_select gather isnan isfinite nanmean nansum nanmedian nanquantile
        fmax fmin fill full full_like new_full fill_diagonal""",
    Kind.CASTS: "to type type_as float half bfloat16 double",
    Kind.CONSUMES: "item tolist numpy argmax argmin long",
    Kind.REFUSES: "multinomial bernoulli binary_cross_entropy",
    Kind.DIFFERENTIATES: "backward grad",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_SPELLINGS = {"truediv": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
REFLECTED = {"__rsub__": "sub", "__rdiv__": "div", "__rtruediv__": "div", "__rpow__": "pow"}

ELEMENTWISE = frozenset(
    """add sub mul div true_divide floor_divide fmod remainder reciprocal pow square sqrt rsqrt exp
    exp2 expm1 log log2 log10 log1p logit xlogy acos asin arccos arcsin acosh atanh atan2 hypot sin
    cos tan sinh cosh erfinv lgamma digamma to type type_as half bfloat16 float""".split()  # noqa: SIM905
)
# Their derivative can be infinite where their value is not, so their operands are kept.
SINGULAR = frozenset(
    "sqrt rsqrt pow acos asin arccos arcsin acosh atan2 hypot div log".split()  # noqa: SIM905
)
# Given finite values, their backward pass gives finite gradients, short of an overflow.
SMOOTH = frozenset(
    """linear matmul bmm conv1d conv2d conv3d conv_transpose2d conv_transpose3d batch_norm
    layer_norm group_norm gelu silu softmax log_softmax cross_entropy add sub mul""".split()  # noqa: SIM905
)
_ARGUMENTS = {
    "pow": ("input", "exponent"),
    "softmax": ("input", "dim"),
    "log_softmax": ("input", "dim"),
    "where": ("condition", "input", "other"),
    "masked_fill": ("input", "mask", "value"),
    "scaled_dot_product_attention": ("query", "key", "value", "attn_mask"),
    "cat": ("tensors",),
    "einsum": ("equation", "first", "second"),
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d"), ("input", "weight", "bias")),
}


class _Functions(dict[str, tuple[str, Kind]]):
    """By a function's `__name__`: the name that messages use, and its kind."""

    def __missing__(self, written: str) -> tuple[str, Kind]:
        name = written.partition(".")[0].strip("_")
        name = REFLECTED.get(written) or _SPELLINGS.get(name, name)
        kind = Kind.CONSUMES if written == "__float__" else _KINDS.get(name, Kind.COMPUTES)
        self[written] = name, kind
        return name, kind


functions = _Functions()


def argument_names(op: str, function: Callable[..., Any] | None, count: int) -> list[str]:
    names: tuple[str, ...] = _ARGUMENTS.get(op, ("input", "other"))
    is_written_out = inspect.isfunction(function) or inspect.ismethod(function)
    if function and is_written_out and op not in ELEMENTWISE and op not in _ARGUMENTS:
        parameters = inspect.signature(function).parameters.values()
        names = tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
    listed = ["input" if name == "self" else name for name in names[:count]]
    return listed + [f"args[{place}]" for place in range(len(listed), count)]
