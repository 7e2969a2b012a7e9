"""The GEMMs for a small M: Hopper's split-K kernel, and GEMV. Both also run emulated."""

import pytest
import torch

from tests.emulator import Emulated
from tests.gpu_checks import assert_repeats, is_hopper
from tests.ops import test_decode_ops, test_lora
from tests.ops.linear_forms import BY_NAME, FORMS

EMULATED = Emulated(
    ["linear", "linear_qkv", "linear_kv", "linear_glu", *test_decode_ops.OPS],
    [
        *(f"torch-ext/bindings/{each}.cpp" for each in ("decode", "gemm", "gemm_call", "row_layout")),
        *(
            f"kernel_src/gemm/{each}"
            for each in ("linear.cpp", "plan.cpp", "kv_append.cu", "sm80.cu", "sm90_split.cu")
        ),
        "kernel_src/rowwise/plan.cpp",
        "tests/emulator/tensor_map.cpp",
    ],
)
BF16, FP16 = torch.bfloat16, torch.float16


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_each_form_emulated(k, form):
    with EMULATED.running(k, multiprocessors=16):
        form.check(k, form.inputs((1, 19, 72, 392), BF16, "cpu"))


@pytest.mark.parametrize("reverse", [False, True])
def test_adapters_in_the_last_split_emulated(k, reverse):
    with EMULATED.running(k, multiprocessors=16, reverse=reverse):
        test_lora.check_sixteen_bits(k, "qkv", FP16, (1, 70, 72, 520, 8), "cpu")


@pytest.mark.parametrize(
    ("dtype", "batch", "stored", "rank"),
    [
        (BF16, 11, None, 40),
        (FP16, 2, torch.int8, 0),
        (BF16, 3, torch.float8_e4m3fn, 8),
        (FP16, 9, torch.float8_e4m3fn, 0),
        (BF16, 18, torch.int8, 8),
        (BF16, 18, None, 8),
    ],
    ids=str,
)
def test_decoding_emulated(k, dtype, batch, stored, rank):
    with EMULATED.running(k):
        test_decode_ops.check_all(k, dtype, "cpu", batch, 80, stored=stored, rank=rank)


def test_wide_norms_and_partial_rope_emulated(k):
    with EMULATED.running(k):
        test_decode_ops.check_qkv(k, test_decode_ops.qkv_arguments(BF16, "cpu", normed="wide", turning=12))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [17, 33, 64, 100, 128, 200, 256, 300, 512, 700, 1024])
@pytest.mark.parametrize(("n", "depth"), [(4096, 4096), (1032, 14344), (14336, 1000)])
def test_true_sizes(k, m, n, depth):
    for name in ("bias", "gate-sample-table", "swiglu"):
        BY_NAME[name].check(k, BY_NAME[name].inputs((1, m, n, depth), BF16 if is_hopper() else FP16, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [17, 128, 256])
def test_the_merge_repeats(k, m):
    inputs = [torch.rand(rows, 16384, dtype=FP16, device="cuda") for rows in (m, 1024)]
    assert_repeats(k.linear, inputs)
