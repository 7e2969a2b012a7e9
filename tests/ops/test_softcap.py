"""Soft-capped attention against fp64."""

import math

import pytest
import torch

from tests.accuracy import assert_accurate

CAP = 5.0


def plain(q, key, value, bias):
    key, value = (each.repeat_interleave(2, dim=2) for each in (key, value))
    scores = CAP * (torch.einsum("bqhd,bkhd->bhqk", q, key) * 0.3 / CAP).tanh() + bias.to(q.dtype)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), value)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("queries", "head_dim"), [(1, 256), (1, 128), (113, 256), (113, 64)])
@pytest.mark.parametrize("has_mask", [False, True])
def test_a_window_with_or_without_a_mask(k, device, dtype, queries, head_dim, has_mask):
    q = torch.randn(2, queries, 4, head_dim, device=device).to(dtype)
    key, value = torch.randn(2, 2, 700, 2, head_dim, device=device).to(dtype)
    mask = torch.randn(2, 1, queries, 700, device=device).to(dtype) if has_mask else None
    behind = torch.arange(700 - queries, 700, device=device)[:, None] - torch.arange(700, device=device)
    bias = torch.where((behind >= 0) & (behind < 500), mask if has_mask else 0.0, -math.inf)
    ours = k.ops.attention.attention_softcap(q, key, value, mask, None, 0.3, True, 500, CAP)
    assert_accurate(
        ours, plain(q, key, value, bias), plain(q.double(), key.double(), value.double(), bias), 500
    )
