"""Attention written out, as the fp64 oracle and as plain PyTorch in a narrower dtype."""

import math

import torch

from tests.accuracy import assert_accurate, poison_next_outputs
from tests.ops.row_ops import random_tensor


def make_inputs(batch, queries, keys, heads, kv_heads, size, dtype, device, layout="contiguous"):
    shapes = [(batch, queries, heads, size), *[(batch, keys, kv_heads, size)] * 2]
    return [random_tensor(shape, dtype, device, layout) for shape in shapes]


def written_out(q, k, v, causal=False, scale=None, mask=None, kv_lengths=None, window=None):
    """Returns the output and the log-sum-exp, computed in q's dtype."""
    (batch, queries, heads, size), keys = q.shape, k.shape[1]
    lengths = torch.full((batch,), keys, device=q.device) if kv_lengths is None else kv_lengths.clamp(0, keys)
    valid = torch.arange(keys, device=q.device) < lengths[:, None]
    kv_head = torch.arange(heads, device=q.device) // (heads // k.shape[2])
    k, v = (each.masked_fill(~valid[..., None, None], 0)[:, :, kv_head] for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (size**-0.5 if scale is None else scale)

    behind = torch.arange(-queries, 0, device=q.device)[:, None] - torch.arange(keys, device=q.device)
    behind = behind + lengths[:, None, None, None]
    hidden = ~valid[:, None, None].expand_as(scores)
    if causal or window:
        hidden = hidden | (behind < 0) | (behind >= (window or keys))
    if mask is not None and mask.dtype == torch.bool:
        hidden = hidden | ~mask
    elif mask is not None:
        hidden = hidden | mask.isneginf()
        scores = scores + mask.to(q.dtype).nan_to_num(neginf=0)
    blind = hidden.all(-1, keepdim=True)
    scores = scores.masked_fill(hidden & ~blind, -math.inf)
    weights = scores.softmax(-1).masked_fill(blind, 0)
    wide = scores if q.dtype == torch.float64 else scores.float()
    return torch.einsum("bhqk,bkhd->bqhd", weights, v), wide.logsumexp(-1).masked_fill(
        blind[..., 0], -math.inf
    )


def check(kernels, q, k, v, **options):
    exact_out, exact_lse = written_out(q.double(), k.double(), v.double(), **options)
    plain_out, _ = written_out(q, k, v, **options)
    _, plain_lse = written_out(q.float(), k.float(), v.float(), **options)
    poison_next_outputs([plain_out, plain_lse])
    out, lse = kernels.attention(q, k, v, return_lse=True, **options)

    longest_sum = max(k.shape[1], k.shape[3])
    assert out.is_contiguous()
    assert_accurate(out, plain_out, exact_out, longest_sum)
    assert_accurate(kernels.attention(q, k, v, **options), plain_out, exact_out, longest_sum)
    blind = exact_lse.isneginf()
    assert torch.equal(lse.isneginf(), blind)
    assert not out.transpose(1, 2)[blind].any()
    assert_accurate(lse[~blind], plain_lse[~blind], exact_lse[~blind], longest_sum)
