"""The INT8 ops: references, and each card's kernels. Run as a module, it is the sanitizers' workload."""

import math

import pytest
import torch

from tests.gpu_checks import assert_repeats, assert_replays, assert_sanitizer_clean, gpu_half
from tests.ops import int8_checks
from tests.ops.fp8_forms import Inputs, uneven
from tests.ops.int8_checks import GEMMS, attention_inputs, check_attention, check_gemm, distance
from tests.ops.probes import Calls
from tests.ops.row_ops import LAYOUTS, random_tensor
from tools.local import load_kernels

BF16, FP16 = torch.bfloat16, torch.float16
each_gemm = pytest.mark.parametrize("name", GEMMS)
each_head_dim = pytest.mark.parametrize("head_dim", [64, 128])


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("width", [64, 128, 192, 576, 2048, 8192, 14336, 32768])
def test_rows(k, device, dtype, width):
    int8_checks.check_rows(k, (2, 5, width), dtype, device, per_token=width == 576)


def test_many_rows_that_share_their_modulation(k, device):
    int8_checks.check_rows(k, (2, 2001, 1088), BF16, device)


def test_rows_of_zeros_and_of_tiny_huge_and_broken_values(k, device):
    int8_checks.check_odd_rows(k, device)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_of_any_layout(k, device, layout):
    x = random_tensor((2, 5, 192), BF16, device, layout)
    int8_checks.assert_quantized(k.ops.quantized.INT8.quantize(x), x)


def test_a_stack_of_matrices(k, device):
    matrices = [uneven((count, 576), BF16, device) for count in (8, 0, 3, 200)]
    int8_checks.assert_quantized(k.ops.quantized.INT8.quantize_stack(matrices), torch.cat(matrices))


@each_gemm
@pytest.mark.parametrize("rank", [0, 72])
def test_gemms(k, tensor_cores, name, rank):
    for sizes in ((2, 113, 336, 192), (1, 1, 16, 64), (3, 270, 144, 832)):
        check_gemm(k, name, sizes, tensor_cores.dtype, tensor_cores.device, rank)


# Between them they take every tile of Hopper's.
LARGE = [(m, 2048, 512) for m in (1000, 2500, 2800, 3000)] + [(m, 2192, 8256) for m in (2200, 2400, 2680)]


def test_the_large_gemms_take_every_tile(k):
    units = {k._ops.ops.linear_plan(*each, 0, 90, 132, True)[2] for each in LARGE}
    assert units == {128, 160, 176, 192, 2 * 160, 2 * 176, 2 * 192}


@pytest.mark.parametrize("sizes", LARGE, ids=str)
def test_large_gemms(k, tensor_cores, sizes):
    if tensor_cores.device == "cpu":
        pytest.skip("too large for the CPU")
    for name, rank in (("gated", 0), ("bias", 64), ("swiglu", 0), ("qkv", 16)):
        check_gemm(k, name, (2, sizes[0] // 2, *sizes[1:]), tensor_cores.dtype, "cuda", rank)


def test_the_rotation_tames_a_channel_that_is_1000_times_the_rest(k, tensor_cores):
    x, weight = torch.randn(2, 256, 1024, device=tensor_cores.device).to(tensor_cores.dtype)
    x[:, 77] *= 1000
    rest = (0, *(None,) * 5, x.dtype == FP16)
    result = k.ops.quantized.INT8.linear(x, None, weight / 32, None, None, *rest)
    assert distance(result, x.double() @ weight.double().T / 32) < 0.015


@each_head_dim
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 700), (203, 113), (401, 1024), (520, 1999)])
def test_attention(k, tensor_cores, head_dim, queries, keys):
    inputs = attention_inputs(2, queries, keys, 6, 2, head_dim, tensor_cores.dtype, tensor_cores.device)
    check_attention(k, *inputs, tensor_cores.has_e4m3)
    check_attention(k, *inputs, tensor_cores.has_e4m3, causal=True)


@each_head_dim
def test_attention_with_options(k, tensor_cores, head_dim):
    int8_checks.check_options(
        k, head_dim, tensor_cores.dtype, tensor_cores.device, tensor_cores.has_e4m3, 300, 600
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attention_reads_any_layout(k, device, layout):
    inputs = [random_tensor((2, tokens, 2, 64), FP16, device, layout) for tokens in (40, 150, 150)]
    assert torch.equal(
        k.attention(*inputs, int8=True), k.attention(*(each.contiguous() for each in inputs), int8=True)
    )


@each_head_dim
def test_keys_that_no_query_sees_have_no_effect(k, tensor_cores, head_dim):
    int8_checks.check_hidden_keys(k, head_dim, tensor_cores.dtype, tensor_cores.device)


@each_head_dim
@pytest.mark.parametrize("size", [3e4, 1e7])
def test_huge_scores(k, tensor_cores, head_dim, size):
    if tensor_cores.dtype == BF16:
        int8_checks.check_huge_scores(k, head_dim, tensor_cores.device, size)
    else:
        pytest.skip("they overflow fp16")


def test_nan_is_not_lost(k, tensor_cores):
    int8_checks.check_nans(k, tensor_cores.device)


def test_many_small_weights_beside_a_sink_keep_their_share(k, tensor_cores):
    """One key has half of the weight, and 4,095 share the rest."""
    q, key, v = (torch.zeros(1, tokens, 1, 64, device=tensor_cores.device) for tokens in (16, 4096, 4096))
    q[..., 0], key[:, 0, :, 0], v[:, 1:] = 8, math.log(4095), 1
    out = k.attention(*(each.to(tensor_cores.dtype) for each in (q, key, v)), int8=True)
    assert (out - 0.5).abs().max() < 0.03


@pytest.mark.gpu
@each_head_dim
def test_a_long_row_loses_nothing_to_short_accumulators(k, head_dim):
    """The first half of the keys, whose values are ones, has 73% of the weight."""
    q, key, v = (torch.zeros(1, tokens, 1, head_dim, device="cuda") for tokens in (200, 2**17, 2**17))
    q[..., 0], key[:, : 2**16, :, 0], v[:, : 2**16] = head_dim**0.5, 1, 1
    out = k.attention(*(each.to(gpu_half()) for each in (q, key, v)), int8=True)
    assert (out - 1 / (1 + math.exp(-1))).abs().max() < 0.015


@pytest.mark.gpu
def test_offsets_past_32_bits(k, require_memory):
    require_memory(20)
    key, v = torch.empty(2, 17, 2**17, 8, 128, device="cuda", dtype=gpu_half()).normal_()
    q = torch.randn_like(key[:, :40])
    last = k.attention(q, key, v, int8=True)[-1:]
    alone = k.attention(q[-1:], key[-1:].clone(), v[-1:].clone(), int8=True)  # at small offsets
    assert distance(last, alone) < int8_checks.ERROR_WITH_E4M3 / 4


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [0, 80])
def test_it_replays_and_repeats(k, arch):
    def draw():
        return [
            *attention_inputs(2, 1500, 1500, 12, 4, 128, gpu_half(), "cuda"),
            uneven((2000, 1536), gpu_half(), "cuda"),
        ]

    def call(q, key, v, weight):
        out = k.attention(q, key, v, causal=True, int8=True)
        rest = (0, *(None,) * 5, out.dtype == FP16)
        return out, k.ops.quantized.INT8.linear(out.flatten(2), None, weight, None, None, *rest)

    with k.dispatch.arch.force(arch):
        assert_replays(call, draw(), draw())
        assert_repeats(call, draw())


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (40, 0)])
def test_nothing(k, device, queries, keys):
    out = k.attention(*attention_inputs(2, queries, keys, 2, 1, 64, FP16, device), int8=True)
    assert out.shape == (2, queries, 2, 64) and not out.any()
    assert GEMMS["bias"].call(k, Inputs.draw(k, (3, 0, 16, 64), FP16, device, "INT8")).shape == (3, 0, 16)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("window", lambda q: (q, {"window": 5})),
        ("return_lse", lambda q: (q, {"return_lse": True})),
        ("mask", lambda q: (q, {"mask": q.new_zeros(9, 9)})),
        ("mask", lambda q: (q, {"mask": q.new_zeros(9).requires_grad_()})),
        ("q", lambda q: (q.requires_grad_(), {})),
        ("q", lambda q: (q[..., :32], {})),
        ("q", lambda q: (q.float(), {})),
        ("int8", lambda q: (q, {"int8": "linear"})),
    ],
)
def test_what_attention_does_not_take_is_named(k, device, name, spoil):
    q, options = spoil(torch.ones(1, 9, 2, 64, dtype=FP16, device=device))
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        k.attention(q, q, q, **{"int8": True, **options})


def test_a_width_that_the_rotation_does_not_divide(k, device):
    with pytest.raises(ValueError, match=r"^x must end in a multiple of 64"):
        k.ops.quantized.INT8.quantize(torch.ones(2, 96, dtype=BF16, device=device))


def test_fakes_and_schemas(k, device):
    ops, x = k.ops.quantized.INT8, uneven((2, 3, 64), FP16, device)
    inputs, row = Inputs.draw(k, (2, 3, 16, 64), FP16, device, "INT8"), x[0, 0]
    with Calls() as calls:
        ops.quantize(x), ops.rmsnorm(x, row, 1e-6), ops.add_rmsnorm(x, x, row, 1e-6)
        ops.adaln(x, x, row, x, row, None, 1e-6, True)
        k.attention(*attention_inputs(2, 5, 9, 2, 1, 64, FP16, device), int8=True)
        for form in GEMMS.values():
            form.call(k, inputs)
    ours = [(function, args) for function, args in calls.seen if function.namespace != "aten"]
    assert len(ours) == 5 + len(GEMMS)
    for function, args in ours:
        torch.library.opcheck(function, args, test_utils=("test_faketensor", "test_aot_dispatch_dynamic"))


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer(tool):
    assert_sanitizer_clean(tool, "tests.ops.test_int8")


if __name__ == "__main__":
    kernels = load_kernels()
    for width in (64, 2112):
        int8_checks.check_rows(kernels, (2, 3, width), FP16, "cuda")
    # With no oracle: its cuBLAS GEMM faults under racecheck.
    lora = tuple(torch.randn(shape, device="cuda", dtype=FP16) for shape in ((2, 70, 16), (288, 8)))
    inputs = Inputs.draw(kernels, (2, 70, 144, 448), FP16, "cuda", "INT8")._replace(lora=lora)
    for arch in (0, 80, 75):
        with kernels.dispatch.arch.force(arch):
            GEMMS["swiglu"].call(kernels, inputs)
            for head_dim in (64, 128):
                heads = attention_inputs(1, 70, 300, 2, 1, head_dim, FP16, "cuda")
                kernels.attention(*heads, mask=torch.arange(300, device="cuda") > 9, int8=True)
    torch.cuda.synchronize()
    print("workload done")
