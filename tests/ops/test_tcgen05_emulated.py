"""The sm_100 kernels and their bindings, on a model of TMA and tcgen05 that was written from the PTX ISA.

It shows that layouts, descriptors and barriers agree with that reading of the ISA. It does not check fences.
"""

import math

import pytest
import torch

from tests.emulator import Emulated
from tests.ops.attention_oracle import check, make_inputs
from tests.ops.linear_forms import BY_NAME, FORMS

BINDINGS = ("attention", "gemm", "gemm_call", "quantize", "row_layout")
KERNELS = (
    *("attention/forward.cpp", "attention/plan.cpp", "attention/sm100.cu"),
    *("gemm/linear.cpp", "gemm/plan.cpp", "gemm/sm100.cu"),
    *("attention/int8/plan.cpp", "rowwise/plan.cpp", "rowwise/norm.cu", "rowwise/quantize_int8.cu"),
)
# It has no other attention or GEMM, so a call that is planned to one raises.
SM100 = Emulated(
    ["attention", "linear", "linear_qkv", "linear_kv", "linear_glu"],
    [
        "tests/emulator/tensor_map.cpp",
        *(f"torch-ext/bindings/{each}.cpp" for each in BINDINGS),
        *(f"kernel_src/{each}" for each in KERNELS),
    ],
)
BF16, FP16 = torch.bfloat16, torch.float16
ORDERS = {
    "late": {},
    "late-reversed": {"reverse": True},
    "prompt": {"prompt": True},
    "prompt-reversed": {"prompt": True, "reverse": True},
}


@pytest.fixture
def emulated(k, request):
    """With two multiprocessors, so that a block has several tiles and its pipelines wrap around."""
    with SM100.running(k, arch=100, multiprocessors=2, **ORDERS[getattr(request, "param", "late")]):
        yield k


each_order = pytest.mark.parametrize("emulated", ORDERS, indirect=True)
each_head_dim = pytest.mark.parametrize("head_dim", [64, 128])


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_each_form_of_gemm(emulated, form):
    form.check(emulated, form.inputs((1, 75, 328, 72), BF16, "cpu"))


@each_order
@pytest.mark.parametrize("name", ["gate-token-table", "swiglu"])
def test_gemms_of_many_tiles(emulated, name):
    BY_NAME[name].check(emulated, BY_NAME[name].inputs((1, 523, 264, 136), FP16, "cpu"))


@pytest.mark.parametrize("tokens", [208, 213, 256, 300])
def test_a_tile_that_spans_samples_takes_each_one_s_gate(emulated, tokens):
    form = BY_NAME["gate-sample"]
    form.check(emulated, form.inputs((11, tokens, 24, 8), BF16, "cpu"))


def test_pairs_of_blocks_share_the_tiles(k):
    with SM100.running(k, arch=100, multiprocessors=7):
        BY_NAME["qkv"].check(k, BY_NAME["qkv"].inputs((2, 150, 392, 40), BF16, "cpu"))
        BY_NAME["bias"].check(k, BY_NAME["bias"].inputs((1, 17, 8, 1000), FP16, "cpu"))


@each_order
@each_head_dim
def test_attention_of_many_tiles(emulated, head_dim):
    q, key, value = make_inputs(1, 330, 600, 2, 1, head_dim, FP16, "cpu")
    check(emulated, q, key, value, window=290, mask=torch.randn(1, 2, 1, 600))


@pytest.mark.parametrize(("head_dim", "queries", "keys"), [(8, 40, 1), (40, 129, 128), (72, 257, 130)])
@pytest.mark.parametrize("causal", [False, True])
def test_odd_sizes(emulated, head_dim, queries, keys, causal):
    check(emulated, *make_inputs(2, queries, keys, 2, 2, head_dim, BF16, "cpu"), causal=causal)


@each_head_dim
@pytest.mark.parametrize("slope", [-0.5, -0.05, 0.5])
def test_scores_that_climb_or_fall_from_tile_to_tile(emulated, head_dim, slope):
    q, key, value = make_inputs(1, 140, 500, 1, 1, head_dim, FP16, "cpu")
    q[:, ::2, :, 0] = math.sqrt(head_dim)
    key[..., 0] = slope * torch.arange(500)[:, None]
    check(emulated, q, key, value)


@each_head_dim
@pytest.mark.parametrize("causal", [False, True])
def test_a_kv_cache_may_hold_nan_past_its_length(emulated, head_dim, causal):
    q, key, value = make_inputs(4, 140, 260, 1, 1, head_dim, BF16, "cpu")
    lengths = torch.tensor([0, 128, 201, 300], dtype=torch.int32)
    stale = torch.arange(260) >= lengths[:, None]
    key[stale], value[stale] = math.nan, math.nan
    check(emulated, q, key, value, kv_lengths=lengths, causal=causal)


def test_masks_that_hide_whole_tiles_and_samples(emulated):
    seen = torch.arange(300) < torch.tensor([0, 7, 300]).view(3, 1, 1, 1)
    inputs = make_inputs(3, 50, 300, 1, 1, 64, BF16, "cpu")
    check(emulated, *inputs, mask=seen)
    check(emulated, *(each[1:] for each in inputs), mask=(~seen[1:]).to(BF16) * torch.finfo(BF16).min)


def test_nan_in_a_key_is_not_lost(emulated):
    q, key, value = make_inputs(1, 40, 300, 2, 2, 64, BF16, "cpu")
    key[0, 207, 0, 0] = math.nan
    out = emulated.attention(q, key, value)
    assert out[:, :, 0].isnan().all()
    assert out[:, :, 1].isfinite().all()


@pytest.mark.parametrize("arch", [90, 103, 110, 120])
def test_no_other_card_gets_these_kernels(k, arch):
    with SM100.running(k, arch=arch):
        with pytest.raises(RuntimeError, match="no code for this GPU"):
            k.attention(*make_inputs(1, 40, 40, 1, 1, 64, BF16, "cpu"))
        with pytest.raises(RuntimeError, match="no code for this GPU"):
            k.linear(*BY_NAME["bare"].inputs((1, 40, 8, 8), BF16, "cpu"))
