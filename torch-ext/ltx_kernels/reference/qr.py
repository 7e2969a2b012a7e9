from __future__ import annotations

import torch
from torch import Tensor

MODES = ("reduced", "complete", "r")


def geqrf(a: Tensor, arch: int) -> tuple[Tensor, Tensor]:
    packed, tau = torch.geqrf(a.float())
    return packed.contiguous(), tau.contiguous()


def qr(a: Tensor, mode: int, arch: int) -> tuple[Tensor, Tensor]:
    q, r = torch.linalg.qr(a.float(), MODES[mode])
    return q.contiguous(), r.contiguous()
