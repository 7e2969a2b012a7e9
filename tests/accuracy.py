"""The accuracy rules, for single ops and for models."""

import math

import torch


def as_tuple(result):
    return (result,) if isinstance(result, torch.Tensor) else tuple(result)


def poison_next_outputs(like, count=4):
    """Ops allocate their own outputs, so leave NaNs in the blocks that the allocator will hand out."""
    blocks = [torch.full(each.shape, math.nan, dtype=each.dtype, device=each.device) for each in like * count]
    del blocks


def assert_accurate(ours, plain, oracle, longest_sum=1):
    """Within twice plain PyTorch's error, one ulp of the largest output, and fp32's own noise."""
    for got, usual, exact in zip(as_tuple(ours), as_tuple(plain), as_tuple(oracle), strict=True):
        assert got.shape == exact.shape
        assert got.dtype == usual.dtype
        assert exact.dtype == torch.float64
        if got.numel() == 0:
            continue
        largest = exact.abs().max().item()
        info = torch.finfo(got.dtype)
        ulp = info.eps * 2.0 ** math.floor(math.log2(max(largest, info.smallest_normal)))
        usual_error = (usual.double() - exact).abs().max().item()
        allowed = 2 * usual_error + ulp + (8 + math.sqrt(longest_sum)) * 2.0**-23 * largest
        error = (got.double() - exact).abs().max().item()
        assert math.isfinite(allowed)
        assert error <= allowed, f"error {error:.3g}, allowed {allowed:.3g}"


def assert_model_accurate(patched, stock, fp32):
    """No further from the fp32 model than 1.25 times the stock model of the same dtype."""
    assert patched.dtype == stock.dtype
    ours, theirs = ((each.double() - fp32.double()).norm().item() for each in (patched, stock))
    assert ours <= 1.25 * theirs, f"L2 distance {ours:.4g} against stock's {theirs:.4g}"
