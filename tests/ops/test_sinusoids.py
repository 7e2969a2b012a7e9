"""RoPE tables and timestep embeddings against diffusers' own: a patched module gives the stock values."""

import contextlib

import pytest
import torch
from diffusers.models.embeddings import Timesteps
from diffusers.models.transformers.transformer_ltx import LTXVideoRotaryPosEmbed
from diffusers.models.transformers.transformer_ltx2 import LTX2AudioVideoRotaryPosEmbed

from tests.emulator import Emulated
from tests.models.subjects import Ltx, OurOps, patched_copy

EMULATED = Emulated(
    ["rope_tables", "timestep_embedding"],
    ["torch-ext/bindings/sinusoids.cpp", "kernel_src/rowwise/sinusoids.cu"],
)


@pytest.fixture(params=["reference", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def check(k, request):
    """Calls a module stock and patched, and counts the patched one's ops."""
    device, is_emulated = "cuda" if request.param == "cuda" else "cpu", request.param == "emulated"

    def check(module, *inputs):
        inputs = [each.to(device) if torch.is_tensor(each) else each for each in inputs]
        model = Ltx().build("cpu")
        model.extra = module
        with EMULATED.running(k) if is_emulated else contextlib.nullcontext(), OurOps() as ops:
            result = patched_copy(k, model).extra(*inputs)
        # The kernels round as PyTorch does on a GPU. An ulp of the largest angle is 2^-10.
        torch.testing.assert_close(result, module(*inputs), rtol=0, atol=2**-7 if is_emulated else 0)
        return sum(ops.counts.values())

    return check


@pytest.mark.parametrize("scales", [None, (8 / 25, 32, 32)])
@pytest.mark.parametrize(("dim", "grid"), [(2048, (3, 5, 7)), (4096, (1, 1, 2)), (18, (4, 9, 8))])
def test_a_grid(check, request, dim, grid, scales):
    if scales is None and "emulated" in request.node.name:
        grid = (1, 2, 2)  # positions past one make larger angles
    assert check(LTXVideoRotaryPosEmbed(dim), torch.zeros(2, 1, 1), *grid, scales) == 1


def test_coordinates_of_each_sample(check):
    coords = (torch.rand(2, 70, 3) * torch.tensor([20, 2048, 2048])).transpose(1, 2)
    assert check(LTXVideoRotaryPosEmbed(64), torch.zeros(2, 1, 1), None, None, None, None, coords) == 1


@pytest.mark.parametrize("rope_type", ["interleaved", "split"])
@pytest.mark.parametrize("in_fp64", [False, True])
@pytest.mark.parametrize(
    ("modality", "axes", "dim"), [("video", 3, 4096), ("video", 1, 2048), ("audio", 1, 64)]
)
def test_intervals(check, modality, axes, dim, in_fp64, rope_type):
    module = LTX2AudioVideoRotaryPosEmbed(
        dim, modality=modality, double_precision=in_fp64, rope_type=rope_type
    )
    assert check(module, 20 * torch.rand(2, 3, 37, 2)[:, :axes]) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize(("width", "cos_first", "shift", "scale"), [(256, True, 0, 1), (640, False, 1, 0.3)])
def test_timesteps(check, dtype, width, cos_first, shift, scale):
    assert check(Timesteps(width, cos_first, shift, scale), (1000 * torch.rand(10)).to(dtype)[::2]) == 1


def test_what_the_kernels_do_not_take_runs_the_stock_code(check):
    x, coords = torch.zeros(1, 1, 1), torch.rand(1, 3, 5)
    assert not check(Timesteps(33, True, 0), torch.rand(3))
    assert not check(Timesteps(32, True, 0), torch.rand(3).double())
    assert not check(Timesteps(32, True, 0), torch.rand(3, requires_grad=True))
    assert not check(LTXVideoRotaryPosEmbed(64), x, 2, 3, 4, (torch.tensor(0.3), 32, 32))
    assert not check(LTXVideoRotaryPosEmbed(10), x, 2, 3, 4)
    for other in (coords.double(), coords.bfloat16(), coords.clone().requires_grad_()):
        assert not check(LTXVideoRotaryPosEmbed(64), x, None, None, None, None, other)
        assert not check(LTX2AudioVideoRotaryPosEmbed(64), other)
