"""Ways to look inside a call: its gradients, and the ops that it dispatches."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.accuracy import as_tuple


def gradients(function, inputs, seeds):
    leaves = [each.detach().requires_grad_() for each in inputs]
    outputs = as_tuple(function(*leaves))
    return torch.autograd.grad(
        outputs, leaves, [seed.to(out.dtype) for seed, out in zip(seeds, outputs, strict=True)]
    )


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append((function, args))
        return function(*args, **(kwargs or {}))
