"""`widen` and `pack_lora`: the reference, the kernel in the emulator, and the kernel on a GPU."""

import pytest
import torch

from tests.emulator import Emulated
from tests.gpu_checks import assert_repeats, assert_replays

CONVERT = Emulated(
    ["widen", "pack_lora"], ["torch-ext/bindings/weights.cpp", "kernel_src/rowwise/convert.cu"]
)
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, k):
    if request.param == "emulated":
        with CONVERT.running(k):
            yield "cpu"
    else:
        yield request.param


def decoded(byte, storage):
    """From the formats' definitions."""
    fraction_bits, bias = (3, 7) if storage == E4M3 else (2, 15)
    exponent, fraction = divmod(byte & 0x7F, 2**fraction_bits)
    if byte & 0x7F == 0x7F or (storage == E5M2 and exponent == 31):
        magnitude = float("nan" if fraction else "inf")
    else:
        magnitude = (bool(exponent) + fraction / 2**fraction_bits) * 2.0 ** (max(exponent, 1) - bias)
    return -magnitude if byte >> 7 else magnitude


@each_dtype
@pytest.mark.parametrize("storage", [E4M3, E5M2], ids=str)
def test_every_stored_value_widens_exactly(k, place, storage, dtype):
    table = torch.tensor([decoded(byte, storage) for byte in range(256)], dtype=torch.float64)
    codes = (torch.arange(21_000) * 37 % 256).to(torch.uint8).to(place)
    # Vectors over several blocks, an odd size, an odd address, nothing, and more than one launch takes.
    parts = [codes[:20_480].view(40, 512), codes[:8207], codes[3:515], codes[:0], *codes[:170].view(17, 10)]
    widened = k.ops.weights.widen([each.view(storage) for each in parts], dtype)
    for result, own in zip(widened, parts, strict=True):
        assert result.dtype == dtype
        torch.testing.assert_close(
            result.cpu().double(), table[own.cpu().long()], rtol=0, atol=0, equal_nan=True
        )


def adapters(ranks, widths, inner, dtypes, device):
    """`ranks` lists each layer's."""
    shapes = [(rank, n) for own, n in zip(ranks, widths, strict=True) for rank in own]
    kinds = [dtypes[i % len(dtypes)] for i in range(len(shapes))]
    downs = [
        torch.randn(rank, inner).to(kind).to(device) for (rank, _), kind in zip(shapes, kinds, strict=True)
    ]
    ups = [torch.randn(n, rank).to(kind).to(device) for (rank, n), kind in zip(shapes, kinds, strict=True)]
    return downs, ups


@each_dtype
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    "ranks", [[[64]], [[1]], [[16], [], [8]], [[4, 3, 16], [8, 8], [5]], [[], [2] * 9]], ids=str
)
def test_packed_adapters_lie_where_the_gemm_reads_them(k, place, ranks, on_device, dtype):
    widths, inner = [136, 24, 50][: len(ranks)], 168
    downs, ups = adapters(ranks, widths, inner, (torch.float32, torch.bfloat16, E4M3, torch.float16), place)
    scales = [0.75 - i for i in range(len(downs))]
    factors = [torch.tensor(2.0**i, device=place) for i in range(len(downs) * on_device)]
    down, up = k.ops.weights.pack_lora(downs, ups, scales, factors, list(map(len, ranks)), widths, dtype)

    rank = -(-max(map(sum, ranks)) // 8) * 8
    expected_down, expected_up = torch.zeros(len(ranks) * rank, inner), torch.zeros(sum(widths), rank)
    index = 0
    for layer, own in enumerate(ranks):
        for column, size in zip([sum(own[:i]) for i in range(len(own))], own, strict=True):
            expected_down[layer * rank + column :][:size] = downs[index].float()
            rows = expected_up[sum(widths[:layer]) :][: widths[layer]]
            rows[:, column : column + size] = ups[index].float() * (scales[index] * 2 ** (index * on_device))
            index += 1
    assert torch.equal(down.cpu(), expected_down.to(dtype))
    assert torch.equal(up.cpu(), expected_up.to(dtype))


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("downs", lambda a: a[0].__setitem__(1, a[0][1][:, :8].contiguous())),
        ("downs", lambda a: a[0].__setitem__(0, a[0][0].T.contiguous().T)),
        ("ups", lambda a: a[1].__setitem__(0, a[1][0][:4])),
        ("ups", lambda a: a[1].__setitem__(0, a[1][0].long())),
        ("ups", lambda a: a[2].pop()),
        ("counts", lambda a: a[4].__setitem__(0, 2)),
    ],
)
def test_a_wrong_argument_is_named(k, place, name, spoil):
    arguments = [*adapters([[4], [4]], [8, 8], 16, [torch.float32], place), [1.0, 1.0], [], [1, 1], [8, 8]]
    spoil(arguments)
    with pytest.raises(ValueError, match=rf"\b{name} "):
        k.ops.weights.pack_lora(*arguments, torch.bfloat16)


@pytest.mark.gpu
def test_they_replay_and_repeat(k):
    def call(down, up):
        packed = k.ops.weights.pack_lora([down], [up], [0.5], [], [1], [len(up)], torch.float16)
        return (*packed, *k.ops.weights.widen([down.to(E4M3), up.to(E5M2)], torch.float16))

    inputs, others = (
        [each[0] for each in adapters([[12]], [999], 2048, [torch.float32], "cuda")] for _ in "ab"
    )
    assert_replays(call, inputs, others)
    assert_repeats(call, inputs)
