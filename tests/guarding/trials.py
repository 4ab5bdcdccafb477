"""One overload of the table, with seeded random arguments."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import pyguard_kernels as pg
from pyguard_kernels.guarding.table import TABLE
from tests.guarding.samples import SAMPLERS, Sampler

ROWS = {name: row for row in TABLE for name in row.overloads}
OVERLOADS = [name for name in ROWS if name.partition(".")[0] in SAMPLERS]
_DIFFERENTIABLE = ("self", "weight", "log_probs", "src", "source", "data")
_NO_DERIVATIVE = ("scatter.reduce", "scatter.value_reduce", "scatter_.reduce", "scatter_.value_r")


class Trial:
    def __init__(self, name, seed):
        packet, _, overload = name.partition(".")
        self.name = name
        self.op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        self.has_out = any(formal.is_out for formal in self.op._schema.arguments)
        torch.manual_seed(seed)
        self.sample = SAMPLERS[packet](Sampler(seed), packet)

    def run(self, device="cpu", backward=False, through=lambda op: op):
        """The results, then the gradients, then the arguments as the op left them."""
        arguments = self.arguments(device)
        leaves = self._require_gradients(arguments) if backward else []
        torch.manual_seed(0)
        results = [t for t in tree_leaves(through(self.op)(**arguments)) if t is not None][:1]
        if leaves and results and results[0].requires_grad:
            results += torch.autograd.grad(results[0].sum(), leaves, materialize_grads=True)
        return results

    def run_transformed(self):
        """Under `torch.func.grad` if the op has a derivative, and else under `functionalize`."""
        arguments = self.arguments()
        names = self._differentiable(arguments)

        def total(*inputs):
            copies = {name: t.clone() for name, t in zip(names, inputs, strict=True)}
            return tree_leaves(self.op(**{**arguments, **copies}))[0].sum()

        if names and not self.name.startswith("_assert_async"):
            return torch.func.grad(total, tuple(range(len(names))))(*(arguments[n] for n in names))
        return torch.func.functionalize(lambda given: self.op(**given))(arguments)

    def arguments(self, device="cpu"):
        arguments = {}
        for formal in self.op._schema.arguments:
            if formal.is_out:
                dtype = torch.int64 if self.name.startswith("multinomial") else torch.float32
                arguments[formal.name] = torch.empty(self.sample.get("out_shape", 0), dtype=dtype)
            elif formal.name in self.sample:
                arguments[formal.name] = _as_type(self.sample[formal.name], str(formal.type))
        return tree_map_only(torch.Tensor, lambda t: t.to(device, copy=True), arguments)

    def _differentiable(self, arguments):
        unsupported = (*_NO_DERIVATIVE, "embedding_renorm_", "_embedding_bag_forward", "_grouped")
        if self.name.startswith(unsupported) or self.has_out:
            return []
        is_loss = "target" in arguments
        names = [name for name in _DIFFERENTIABLE if not (is_loss and name == "weight")]
        tensors = [name for name in names if isinstance(arguments.get(name), torch.Tensor)]
        return [name for name in tensors if arguments[name].is_floating_point()]

    def _require_gradients(self, arguments):
        leaves = {
            name: arguments[name].requires_grad_() for name in self._differentiable(arguments)
        }
        arguments.update({name: leaf.clone() for name, leaf in leaves.items()})
        return list(leaves.values())

    def verdict(self):
        """The class of error that the sample calls for, or None."""
        if "is_bad" in self.sample:
            return pg.GuardError if self.sample["is_bad"] else None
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


def is_degenerate(trial):
    """Torch refuses some empty tensors itself, on the host, whatever the values."""
    return any(isinstance(t, torch.Tensor) and not t.numel() for t in tree_leaves(trial.sample))


def trials(name, count):
    return (trial for seed in range(count) if not is_degenerate(trial := Trial(name, seed)))
