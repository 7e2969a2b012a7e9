"""Our attention's forward pass with either backward, against SDPA and fp64."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.accuracy import assert_model_accurate
from tests.gpu_checks import is_hopper
from tests.models.subjects import OurOps

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def on_hopper():
    if not is_hopper():
        pytest.skip("needs a Hopper GPU")


@pytest.mark.parametrize(
    ("head_dim", "kv_heads", "causal", "queries", "keys", "hidden"),
    [
        *[(64, 4, False, 200, 333, None), (128, 2, True, 200, 200, None), (64, 1, True, 200, 200, None)],
        *[(64, 4, False, 2060, 128, each) for each in (None, False, -1e4, -torch.inf)],
        (64, 4, False, 200, 128, -torch.inf),
        *[(128, 2, False, 1026, 77, False), (128, 4, False, 1026, 77, False), (64, 4, False, 201, 77, -1e4)],
        *[(128, 2, True, 200, 200, False), (64, 4, True, 77, 77, False)],
    ],
)
@pytest.mark.parametrize("batch", [1, 3])
def test_it_is_as_accurate_as_sdpa(k, batch, head_dim, kv_heads, causal, queries, keys, hidden):
    """`hidden` is the mask's value for a key that does not count. None of a third sample's does."""

    def run(attend, dtype):
        own = [each.to(dtype).requires_grad_() for each in inputs]
        out = attend(*own)
        return out, *torch.autograd.grad(out, own, grad.to(dtype))

    def sdpa(*heads):
        heads = [each.transpose(1, 2) for each in heads]
        dense = mask if hidden in (None, False) else mask.to(heads[0])
        dense = dense.expand(-1, -1, queries, -1).tril() if causal and mask is not None else dense
        return torch.nn.functional.scaled_dot_product_attention(
            *heads, dense, is_causal=causal and mask is None, scale=0.2, enable_gqa=True
        ).transpose(1, 2)

    shapes = [(batch, *each, head_dim) for each in ((queries, 4), *[(keys, kv_heads)] * 2, (queries, 4))]
    seen = (torch.arange(keys) < torch.tensor([30, keys, 0])[:batch, None])[:, None, None].cuda()
    mask = {None: None, False: seen}[hidden] if not hidden else torch.where(seen, 0.0, hidden).bfloat16()
    *inputs, grad = [torch.randn(shape, device="cuda").bfloat16().float() for shape in shapes]
    backward, narrow = k.fused.attention_backward, [each.bfloat16() for each in inputs]
    is_ours = queries > 1024 and kv_heads == 4
    assert backward.supports(*narrow, mask, 0.2, causal) == is_ours  # cuDNN is switched off
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), OurOps() as ops:
        assert backward.supports(*narrow, mask, 0.2, causal)
        results = [
            run(lambda *heads: backward.attention_with_gradients(*heads, mask, 0.2, causal), torch.bfloat16),
            run(sdpa, torch.bfloat16),
        ]
    assert ops.counts["attention_backward"] == is_ours
    for ours, stock, exact in zip(*results, run(sdpa, torch.float64), strict=True):
        assert_model_accurate(ours[:2], stock[:2], exact[:2])
        assert (ours[2:] - exact[2:]).norm() <= 0.01 * exact[2:].norm()


@pytest.mark.parametrize("queries", [100, 2048])
def test_attentions_backward_takes_views_and_a_mask_for_each_head(k, queries):
    query, grad = torch.randn(2, 1, queries, 4, 64, device="cuda").bfloat16()
    both = torch.randn(1, 72, 2, 4, 64, device="cuda").bfloat16()
    mask, results = torch.randn(1, 4, 1, 72, device="cuda").bfloat16(), []
    for dtype in (torch.bfloat16, torch.float64):
        inputs = [each.detach().to(dtype).requires_grad_() for each in (query, both)]
        heads = inputs[0], *inputs[1].unbind(2)
        if dtype == torch.bfloat16:
            out = k.fused.attention_backward.attention_with_gradients(*heads, mask, 0.125, False)
        else:
            heads = [each.transpose(1, 2) for each in heads]
            out = torch.nn.functional.scaled_dot_product_attention(*heads, mask.double()).transpose(1, 2)
        results.append(torch.autograd.grad(out, inputs, grad.to(dtype)))
    for ours, exact in zip(*results, strict=True):
        assert (ours - exact).norm() <= 0.01 * exact.norm()
