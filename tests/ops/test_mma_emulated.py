"""The mma.sync GEMM and the INT8 kernels with their bindings, on a model of the MMAs from the PTX ISA.

Hopper's INT8 GEMM is not among them. Turing's MMAs run as the larger ones that they add up to.
"""

import pytest
import torch

from tests.emulator import Emulated
from tests.models.vision import load_attention_inputs
from tests.ops import int8_checks, test_lora
from tests.ops.attention_oracle import written_out
from tests.ops.linear_forms import BY_NAME, FORMS

BINDINGS = ("attention", "gemm", "gemm_call", "gemm_scaled", "quantize", "row_layout")
KERNELS = (
    *("attention/forward.cpp", "attention/plan.cpp"),
    *(f"attention/int8/{each}" for each in ("plan.cpp", "sm80.cu", "sm90.cu")),
    *("gemm/linear.cpp", "gemm/plan.cpp", "gemm/sm75.cu", "gemm/sm80.cu"),
    *("rowwise/plan.cpp", "rowwise/norm.cu", "rowwise/quantize_int8.cu"),
)
GEMMS, ROWS = ("linear", "linear_qkv", "linear_glu"), ("quantize", "rmsnorm", "add_rmsnorm", "adaln")
MMA = Emulated(
    [*GEMMS, "linear_kv", *(f"{each}_int8" for each in (*GEMMS, *ROWS, "attention"))],
    [*(f"torch-ext/bindings/{each}.cpp" for each in BINDINGS), *(f"kernel_src/{each}" for each in KERNELS)],
)
BF16, FP16 = torch.bfloat16, torch.float16
each_order = pytest.mark.parametrize("reverse", [False, True])
each_head_dim = pytest.mark.parametrize("head_dim", [64, 128])
each_attention = pytest.mark.parametrize("arch", [80, 90])


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_each_form_of_gemm(k, form):
    with MMA.running(k, arch=80):
        form.check(k, form.inputs((1, 75, 136, 72), BF16, "cpu"))


# On one SM, 200 rows take the large tile: three stages on sm_80, and two on sm_86.
@each_order
@pytest.mark.parametrize(("arch", "rows"), [(75, 140), (80, 100), (80, 200), (86, 200)])
def test_each_tile_in_both_precisions(k, arch, rows, reverse):
    with MMA.running(k, arch=arch, multiprocessors=1, reverse=reverse):
        BY_NAME["bias"].check(k, BY_NAME["bias"].inputs((1, rows, 72, 264), FP16, "cpu"))
        int8_checks.check_gemm(k, "gated", (1, rows, 72, 448), FP16, "cpu", rank=8)


@pytest.mark.parametrize("name", ["swiglu", "qkv"])
def test_adapters(k, name):
    with MMA.running(k, arch=80):
        test_lora.check_sixteen_bits(k, name, BF16, (1, 20, 136, 16, 72), "cpu")
        int8_checks.check_gemm(k, name, (1, 20, 136, 64), BF16, "cpu", rank=72)


@each_order
@pytest.mark.parametrize("width", [64, 128, 576, 2112])
def test_rows(k, width, reverse):
    with MMA.running(k, reverse=reverse):
        int8_checks.check_rows(k, (2, 5, width), BF16, "cpu")


def test_odd_rows(k):
    with MMA.running(k):
        int8_checks.check_odd_rows(k, "cpu")


@each_attention
@each_order
@each_head_dim
def test_attention_through_all_stages(k, arch, head_dim, reverse):
    with MMA.running(k, arch=arch, multiprocessors=1, reverse=reverse):
        inputs = int8_checks.attention_inputs(1, 20, 420, 2, 2, head_dim, BF16, "cpu")
        int8_checks.check_attention(k, *inputs, has_e4m3=arch == 90)


@each_attention
def test_attention_with_options(k, arch):
    with MMA.running(k, arch=arch):
        int8_checks.check_options(k, 64, FP16, "cpu", has_e4m3=arch == 90)


@each_attention
@pytest.mark.parametrize("size", [3e4, 1e7])
def test_huge_scores(k, arch, size):
    with MMA.running(k, arch=arch):
        int8_checks.check_huge_scores(k, 128, "cpu", size)


@each_attention
def test_hidden_keys_and_nans(k, arch):
    with MMA.running(k, arch=arch):
        int8_checks.check_hidden_keys(k, 64, FP16, "cpu")
        int8_checks.check_nans(k, "cpu")


@each_attention
def test_real_attention_inputs(k, arch):
    """Each head's first queries, against all of its keys."""
    for query, key, values in ([each.to(FP16) for each in layer] for layer in load_attention_inputs("cpu")):
        heads = query[:, :64], key, values
        exact, _ = written_out(*(each.double() for each in heads))
        with MMA.running(k, arch=arch):
            result = k.attention(*heads, int8=True)
        assert int8_checks.distance(result, exact) < 0.02
        if arch == 90:
            expected = int8_checks.reference(k, *heads)
            assert int8_checks.distance(result, expected) < int8_checks.distance(result, exact) / 3
