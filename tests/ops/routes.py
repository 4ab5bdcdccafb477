"""Each way in which a loss can be computed, as `route(loss_of, x) -> (loss, gradient)`."""

import torch
from torch.autograd import forward_ad

import pyguard_kernels as pg


def fused(loss_of, x, **options):
    x = x.detach().requires_grad_()
    loss = loss_of(x)
    return loss.detach(), torch.autograd.grad(loss.sum(), x, **options)[0].detach()


def registered(loss_of, x):
    with torch.device(x.device):
        return fused(loss_of, x)


def portable(loss_of, x):
    with forward_ad.dual_level():
        return fused(loss_of, x)


def transformed(loss_of, x):
    gradient, loss = torch.func.grad_and_value(loss_of)(x)
    return loss, gradient


def compiled(route):
    def run(loss_of, x):
        torch.compiler.reset()
        return route(torch.compile(loss_of, backend="aot_eager", fullgraph=True), x)

    return run


def deferred(route):
    def run(loss_of, x):
        with pg.deferred():
            return route(loss_of, x)

    return run


ROUTES = {
    "fused": fused,
    "registered": registered,
    "create_graph": lambda loss_of, x: fused(loss_of, x, create_graph=True),
    "portable": portable,
    "torch.func": transformed,
    "fused, deferred": deferred(fused),
    "portable, deferred": deferred(portable),
    "fused, compiled": compiled(fused),
    "portable, compiled": compiled(portable),
}
