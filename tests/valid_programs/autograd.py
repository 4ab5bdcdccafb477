"""Programs that use autograd beyond one plain backward pass."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.valid_programs.registry import Tagger, batch, program, with_gradients


@program
def gradient_penalty():
    model = Tagger()
    first = torch.autograd.grad(model(*batch()), model.parameters(), create_graph=True)
    return first, with_gradients(sum(gradient.square().sum() for gradient in first), model)


@program
def third_derivative():
    x, labels = torch.randn(3, 4, dtype=torch.float64, requires_grad=True), torch.arange(3)
    value = F.cross_entropy(x, labels) * F.binary_cross_entropy(x.sigmoid(), torch.rand_like(x))
    for _ in range(3):
        value = torch.autograd.grad(value.square().sum(), x, create_graph=True)[0]
    return value


@program
def hessian_and_batched_jacobian():
    def loss(x):
        return F.cross_entropy(x[torch.tensor([1, 1, 0])], torch.arange(3), reduction="none")

    x, functional = torch.randn(2, 3), torch.autograd.functional
    return functional.hessian(lambda x: loss(x).sum(), x), functional.jacobian(
        loss, x, vectorize=True
    )


@program
def forward_mode():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.randn(4, 3), torch.randn(4, 3))
        loss = F.cross_entropy(x.index_select(0, torch.tensor([3, 0])), torch.tensor([2, 1]))
        return tuple(forward_ad.unpack_dual(loss))


@program
def gradients_for_each_sample():
    model, batches = Tagger(), [torch.stack(part) for part in zip(batch(), batch(), strict=True)]
    gradient_of = torch.func.grad(lambda p, *batch: torch.func.functional_call(model, p, batch))
    return torch.vmap(gradient_of, (None, 0, 0))(dict(model.named_parameters()), *batches)


@program
def functionalized():
    def fill(x, index):
        return x.clone().index_fill_(0, index, 1).scatter_(0, index[:1], 2)

    return torch.func.functionalize(fill)(torch.zeros(4), torch.tensor([3, 0]))


@program
def tensor_hooks_while_building_a_graph():
    seen, weight = [], torch.randn(3, 4, requires_grad=True)
    logits = weight * 1
    logits.retain_grad()
    logits.register_hook(lambda gradient: seen.append(gradient) or -gradient)
    weight.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.clone()))
    F.cross_entropy(logits, torch.tensor([0, 1, 3])).backward(create_graph=True)
    return seen, logits.grad


@program
def module_hooks():
    model, seen = Tagger(), []
    model.head.register_forward_pre_hook(lambda _, args: seen.append("before") or (args[0] * 2,))
    model.head.register_forward_hook(lambda _, args, output: seen.append("after") or output + 1)
    model.head.register_full_backward_hook(lambda _, into, out: seen.append((into, out)))
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        return with_gradients(model(*batch()), model), seen


@program
def a_hook_that_mends_a_nan_gradient():
    model = nn.Linear(2, 2, bias=False)
    features = model(torch.zeros(1, 2))
    features.register_hook(torch.nan_to_num)
    return with_gradients(features.abs().sqrt().sum(), model)


@program
def a_custom_function_that_indexes_backward():
    class Permuted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, order):
            ctx.save_for_backward(order)
            return x[order]

        @staticmethod
        def backward(ctx, gradient):
            return gradient[ctx.saved_tensors[0].argsort()], None

    x = torch.randn(5, requires_grad=True)
    return with_gradients(Permuted.apply(x, torch.randperm(5)), x)


@program
def checkpoints_with_dropout():
    model, (ids, labels) = Tagger(), batch()

    def tail(rows):
        return F.cross_entropy(model.head(F.dropout(rows))[torch.arange(6)], labels)

    for reentrant in False, True:
        checkpoint(tail, model.table(ids), use_reentrant=reentrant).backward()
    return [parameter.grad for parameter in model.parameters()]


@program
def activations_saved_elsewhere():
    model = Tagger()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        loss = model(*batch())
    loss.backward(retain_graph=True)
    return with_gradients(loss, model)


@program
def anomaly_mode_and_dispatch_modes():
    model = Tagger()
    with torch.autograd.detect_anomaly(), FlopCounterMode(display=False) as counter:
        results = with_gradients(model(*batch()), model)
    return results, counter.get_total_flops()


@program
def sparse_gradients():
    table, bags = nn.Embedding(9, 2, sparse=True), nn.EmbeddingBag(9, 2, sparse=True)
    ids = torch.randint(9, (2, 3))
    return with_gradients(table(ids).sum(1) * bags(ids), table, bags)
