"""`geqrf` and `qr` in fp32, beside PyTorch's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .case import Case, Result, Setting
from .timing import alternate, graph_timer, input_sets, wall_timer

EPS = 2.0**-23
# batch, rows, columns
SQUARES = [(20, 32), (40, 176), (40, 352), (640, 512), (60, 1024), (8, 2048), (2, 4096)]
SHAPES = [(batch, side, side) for batch, side in SQUARES]
# Where PyTorch could be the faster.
EDGES = [(65536, 8, 8), (4096, 64, 64), (1, 512, 512), (64, 4096, 16), (1, 65536, 64), (1, 8192, 8192)]
EDGES += [(1, 2**20, 32), (1, 32768, 1024), (1, 12288, 12288), (1, 64, 65536)]
PEERS: dict[str, Callable[[Tensor], object]] = {"geqrf": torch.geqrf, "qr": torch.linalg.qr}
CHECKED_MATRICES = 2


def unpacked(packed: Tensor, tau: Tensor) -> tuple[Tensor, Tensor]:
    count = tau.shape[-1]
    return torch.linalg.householder_product(packed[..., :count], tau), packed[..., :count, :].triu()


def errors(a: Tensor, q: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
    """Each matrix's |A - QR| / |A| and |Q^T Q - I|, in fp64 and the 1-norm."""
    a, q, r = a.double(), q.double(), r.double()
    norm = functools.partial(torch.linalg.matrix_norm, ord=1)
    identity = torch.eye(q.shape[-1], dtype=q.dtype, device=q.device)
    return norm(a - q @ r) / norm(a).clamp(min=1e-300), norm(q.mT @ q - identity)


def _prepare(op: str, shape: tuple[int, int, int], setting: Setting) -> Callable[[], Result]:
    device, kernels = setting.device, setting.kernels
    batch, rows, columns = (2, 8, 8) if setting.tiny else shape
    draw = functools.partial(torch.randn, batch, rows, columns, device=device)

    def ours(a: Tensor) -> tuple[Tensor, Tensor]:
        with kernels.dispatch.paths.force("qr"):
            return getattr(kernels, op)(a)

    a = draw()
    factors = [each[-CHECKED_MATRICES:] for each in ours(a)]
    found = errors(a[-CHECKED_MATRICES:], *(unpacked(*factors) if op == "geqrf" else factors))
    worst = torch.cat(found).max().item() / (max(rows, columns) * EPS)
    if not worst <= 4:
        raise AssertionError(f"wrong result: an error of {worst:.3g} n eps, limit 4")

    def measure() -> Result:
        sets = input_sets(lambda: (draw(),), 8 * a.numel(), device)[:20]
        # PyTorch's solvers are not all safe to capture, so the ratio is of two wall-clock times.
        timers = {
            "ours": wall_timer(lambda: ours(a), device),
            "torch": wall_timer(lambda: PEERS[op](a), device),
            "ours, replayed": graph_timer(ours, sets, device),
        }
        seconds, spread = alternate(timers, 3)
        short, long = sorted((rows, columns))
        flops = batch * 2 * short**2 * (long - short / 3)
        return Result(seconds, ("torch",), spread, flops=flops if op == "geqrf" else None)

    return measure


def cases() -> Iterator[Case]:
    for op in PEERS:
        for shape in SHAPES + EDGES * (op == "geqrf"):
            name = f"householder {op} {'edge ' * (shape in EDGES)}{','.join(map(str, shape))}"
            yield Case(name, functools.partial(_prepare, op, shape))
