"""Hard matrices, and the bounds that a QR of them must meet."""

import torch

from benchmarks.qr import EPS, errors, unpacked


def _decades(count, last):
    return torch.logspace(0, last, count)


def _low_rank(m, n):
    rank = max(min(m, n) // 3, 1)
    return torch.randn(m, rank) @ torch.randn(rank, n)


def _zero_columns(m, n):
    return torch.randn(m, n) * (torch.arange(n) % 3 != 0)


FAMILIES = {
    "dense": torch.randn,
    "columns scaled": lambda m, n: torch.randn(m, n) * _decades(n, -4),
    "rank-deficient": _low_rank,
    "nearly rank-deficient": lambda m, n: _low_rank(m, n) + 1e-5 * torch.randn(m, n),
    "nearly collinear": lambda m, n: torch.randn(m, 1) + 1e-4 * torch.randn(m, n),
    "clustered scales": lambda m, n: torch.randn(m, n) * 1e-3 ** torch.randint(3, (n,)),
    "banded": lambda m, n: torch.randn(m, n).triu(-3).tril(3),
    "rows scaled": lambda m, n: torch.randn(m, n) * _decades(m, -6)[torch.randperm(m), None],
    "upper triangular": lambda m, n: torch.randn(m, n).triu(),
    "lower triangular": lambda m, n: torch.randn(m, n).tril(),
    "zero": torch.zeros,
    "zero columns": _zero_columns,
    "ones": torch.ones,  # what is left shrinks by eps at each step
    "positive": torch.rand,  # truncated sums all err the same way
    "tiny": lambda m, n: torch.randn(m, n) * 1e-30,
    "huge": lambda m, n: torch.randn(m, n) * 1e30,
    "tiny and rank-deficient": lambda m, n: _low_rank(m, n) * 1e-30,
    "tiny and huge columns": lambda m, n: torch.randn(m, n) * 10.0 ** (30 * torch.randint(-1, 2, (n,))),
    "fading rows": lambda m, n: torch.randn(m, n) * _decades(m, -36)[:, None],
}
# For shapes on which all would take too long.
HARDEST = ("dense", "ones", "tiny and huge columns")


def _inside_nans(m, n, device, left, right):
    whole = torch.full((2, m + 2, left + n + right), torch.nan, device=device)
    return whole[:, 1:-1, left : left + n].normal_()


LAYOUTS = {
    "one matrix": lambda m, n, device: torch.randn(m, n, device=device),
    "two batch dimensions": lambda m, n, device: torch.randn(2, 1, 2, m, n, device=device),
    "batch permuted": lambda m, n, device: torch.randn(2, 2, m, n, device=device).transpose(0, 1),
    "batch expanded": lambda m, n, device: torch.randn(m, n, device=device).expand(2, m, n),
    "rows expanded": lambda m, n, device: torch.randn(2, 1, n, device=device).expand(2, m, n),
    "transposed": lambda m, n, device: torch.randn(2, n, m, device=device).mT,
    "every other column": lambda m, n, device: torch.randn(2, m, 2 * n, device=device)[..., ::2],
    "aligned slice": lambda m, n, device: _inside_nans(m, n, device, 4, 4),
    "misaligned slice": lambda m, n, device: _inside_nans(m, n, device, 1, 3),
    "odd row stride": lambda m, n, device: _inside_nans(m, n, device, 0, 1),
    "fp16": lambda m, n, device: torch.randn(2, m, n, device=device).half(),
    "bf16": lambda m, n, device: torch.randn(2, m, n, device=device).bfloat16(),
}

# name: (arch, rows, columns), about the smallest that reach each kernel and each kind of launch
KERNEL_PATHS = {
    "small, four to a warp": (90, 7, 5),
    "small, two to a warp": (90, 9, 16),
    "small": (90, 32, 29),
    "one launch": (90, 70, 36),
    "one launch, wide": (90, 3, 37),
    "one launch, 8 slots": (90, 130, 33),
    "one launch, 16 slots": (90, 260, 36),
    "steps, wide": (90, 34, 200),
    "cluster of 2": (90, 515, 36),
    "cluster of 3": (90, 1030, 5),
    "tall": (80, 545, 35),
    "tall, one column": (80, 520, 1),
    "sm75": (75, 130, 67),
    "sm75 steps": (75, 200, 232),
    "sm75 tall, then on the chip": (75, 280, 70),
}


def mixed_batch(m, n, families=FAMILIES):
    return torch.stack([FAMILIES[name](m, n) for name in families])


def assert_gates(a, q, r):
    """For each matrix, beside `torch.geqrf` on the same device."""
    assert q.dtype == r.dtype == torch.float32
    assert torch.equal(r, r.triu())
    unit = max(a.shape[-2:]) * EPS
    ours, theirs = errors(a, q, r), errors(a, *unpacked(*torch.geqrf(a.float())))
    for name, error, usual, limit in zip(("A - QR", "Q^T Q - I"), ours, theirs, (20, 100), strict=True):
        # Where the peer overflows, the absolute bound stands alone.
        allowed = (10 * usual + 4 * unit).nan_to_num(torch.inf).clamp(max=limit * unit)
        assert (error <= allowed).all(), f"{name}: {(error / unit).tolist()} times n eps"


def assert_factors(k, a, mode="reduced"):
    """Through both ops, which must agree."""
    before = a.clone()
    packed, tau = k.geqrf(a)
    assert (packed.shape, tau.shape) == (a.shape, (*a.shape[:-2], min(a.shape[-2:])))
    assert_gates(a, *unpacked(packed, tau))
    q, r = k.qr(a, mode)
    assert q.shape[-1] == (a.shape[-2] if mode == "complete" else tau.shape[-1])
    assert_gates(a, q, r)
    assert torch.equal(r, packed[..., : r.shape[-2], :].triu())
    assert torch.equal(a, before)


def assert_empty(k, device):
    for shape in ((0, 5, 3), (0, 50, 40), (2, 0, 3), (2, 3, 0), (2, 40, 0), (2, 0, 40), (0, 0)):
        a = torch.empty(shape, device=device)
        torch.testing.assert_close(tuple(k.geqrf(a)), tuple(torch.geqrf(a.cpu())), check_device=False)
        for mode in ("reduced", "complete", "r"):
            expected = torch.linalg.qr(a.cpu(), mode)
            torch.testing.assert_close(tuple(k.qr(a, mode)), tuple(expected), check_device=False)


def assert_isolated(k, m, n, device):
    """From neighbours that are not finite."""
    a = torch.randn(3, m, n, device=device)
    alone = k.qr(a)
    a[0, m // 2, 0], a[2, 0, n // 2] = torch.nan, torch.inf
    beside = k.qr(a)
    assert all(torch.equal(first[1], second[1]) for first, second in zip(alone, beside, strict=True))
    assert not beside.R[0].isfinite().all()
    assert not beside.R[2].isfinite().all()
