"""The ops between convolutions: their references, their kernels in the emulator, and on a GPU."""

import contextlib

import pytest
import torch

from tests.gpu_checks import assert_same
from tests.ops.channel_ops import EMULATED, FORMULAS, SHAPES, arguments, call, check

each_op = pytest.mark.parametrize("name", FORMULAS)
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
KERNELS = ["emulated", "emulated in reverse", pytest.param("cuda", marks=pytest.mark.gpu)]
kernels_only = pytest.mark.parametrize("where", KERNELS, indirect=True)


@pytest.fixture(params=["reference", *KERNELS])
def where(k, request):
    emulated, reverse = "emulated" in request.param, "reverse" in request.param
    with EMULATED.running(k, reverse=reverse) if emulated else contextlib.nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"


@each_op
@each_dtype
def test_with_all_arguments_and_without_each(k, where, name, dtype):
    given = arguments(name, dtype, where)
    check(k, name, given)
    optional = [key for key, each in given.items() if torch.is_tensor(each)][1:]
    for absent in [*([key] for key in optional), optional]:
        check(k, name, given | dict.fromkeys(absent))
    for flag in {"silu", "normalized", "return_sum"}.intersection(given):
        check(k, name, given | {flag: False})


@each_dtype
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *(("norm_pad_frames", (1, 2, 3, 3, channels)) for channels in (8, 48, 256, 512, 1024, 2048)),
        ("norm_pad_frames", (1, 2, 13, 11, 128)),
        ("norm_pad_frames", (3, 1, 1, 1, 8)),
        *(("reflect_pad", shape) for shape in [(1, 1, 2, 2, 8), (1, 1, 3, 2, 2048), (1, 2, 13, 3, 128)]),
        *(("prepend_frames", shape) for shape in [(3, 1, 1, 1, 8), (1, 4, 9, 9, 96), (1, 1, 7, 1, 384)]),
        *(("double_pixels", shape) for shape in [(1, 1, 1, 1, 8), (1, 2, 7, 1, 192)]),
        ("pad_frames", (1, 2, 33, 35, 8)),
        ("depth_to_space", (1, 1, 1, 1, 64)),
        ("depth_to_space", (1, 2, 3, 5, 4096)),
        *(("transpose_filters", shape) for shape in [(1, 8, 1), (3, 48, 27), (2, 1024, 27), (7, 128, 9)]),
        *(("group_norm", shape) for shape in [(1, 8, 1, 1), (2, 8, 7, 41), (1, 1200, 8, 8), (3, 4, 64, 64)]),
    ],
    ids=str,
)
def test_sizes(k, where, name, shape, dtype):
    check(k, name, arguments(name, dtype, where, shape))


@pytest.mark.parametrize("name", ["pad_frames", "norm_pad_frames", "reflect_pad"])
@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize(("before", "after"), [(0, 0), (2, 0), (1, 3)])
def test_padding(k, where, name, frames, before, after):
    given = arguments(name, torch.bfloat16, where, (2, frames, 3, 3, 16))
    check(k, name, given | {"before": before, "after": after})


@pytest.mark.parametrize(
    ("frames", "history", "before", "tail_frames"), [(1, 0, 0, 0), (1, 0, 2, 2), (1, 2, 2, 2), (3, 2, 3, 6)]
)
@pytest.mark.parametrize(("channels", "wider"), [(96, 128), (8, 264)])
def test_history_and_zero_channels(k, where, frames, history, before, tail_frames, channels, wider):
    given = arguments("prepend_frames", torch.bfloat16, where, (2, frames, 3, 2, channels))
    given["history"] = torch.randn(2, history, 3, 2, channels).to(given["x"])
    check(k, "prepend_frames", given | {"before": before, "tail_frames": tail_frames, "channels": wider})


VIEWS = {
    "the first channels": lambda x: torch.cat([x, x], dim=-1)[..., : x.shape[-1]],
    "the first columns": lambda x: torch.cat([x, x], dim=-2)[..., : x.shape[-2], :] if x.dim() > 1 else x,
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "step of two": lambda x: x.repeat_interleave(2, dim=-1)[..., ::2],
    "dimensions reversed": lambda x: (
        x.permute(*range(x.dim())[::-1]).contiguous().permute(*range(x.dim())[::-1])
    ),
    "part of a longer one": lambda x: torch.cat([x, x], dim=min(1, x.dim() - 1)).chunk(
        2, min(1, x.dim() - 1)
    )[1],
    "expanded": lambda x: x[:1].expand(x.shape),
}


@each_op
@pytest.mark.parametrize("view", VIEWS)
def test_views(k, where, name, view):
    given = arguments(name, torch.bfloat16, where)
    check(k, name, {key: VIEWS[view](each) if torch.is_tensor(each) else each for key, each in given.items()})


@each_op
def test_an_empty_batch(k, where, name):
    given = arguments(name, torch.bfloat16, where, (0, *SHAPES[name][1:]))
    result = call(k, name, given)
    assert len(result if torch.is_tensor(result) else result[0]) == 0
    check(k, name, arguments(name, torch.bfloat16, where))


def test_squares_past_fp16(k, where):
    given = arguments("norm_pad_frames", torch.float16, where)
    given |= dict.fromkeys(["bias", "residual", "weight", "scale", "shift"])
    given["x"].fill_(26_000)
    assert call(k, "norm_pad_frames", given)[0].unique().tolist() == [
        torch.tensor(1.0).sigmoid().half().item()
    ]


@kernels_only
def test_a_group_far_from_zero(k, where):
    given = arguments("group_norm", torch.float32, where)
    given["x"] += 10_000
    check(k, "group_norm", given)


@kernels_only
@pytest.mark.parametrize("name", ["norm_pad_frames", "group_norm"])
def test_a_sample_does_not_depend_on_the_batch(k, where, name):
    given = arguments(name, torch.float32, where)
    last = {key: each[1:] for key, each in given.items() if torch.is_tensor(each) and each.dim() > 1}
    together, alone = call(k, name, given), call(k, name, given | last)
    assert_same(alone, together[1:] if torch.is_tensor(together) else [each[1:] for each in together])


@kernels_only
@pytest.mark.parametrize(
    ("name", "key", "change"),
    [
        ("pad_frames", "x", lambda x: x[..., :12]),
        ("pad_frames", "x", lambda x: x[0]),
        ("pad_frames", "x", lambda x: x[:, :0]),
        ("pad_frames", "x", lambda x: x.long()),
        ("pad_frames", "bias", lambda bias: bias[:8]),
        ("pad_frames", "residual", lambda residual: residual.float()),
        ("pad_frames", "before", lambda _: -1),
        ("norm_pad_frames", "scale", lambda scale: scale.expand(-1, 3, -1, -1, -1)),
        ("reflect_pad", "after", lambda _: -1),
        ("prepend_frames", "history", lambda history: history.repeat(1, 3, 1, 1, 1)),
        ("prepend_frames", "history", lambda history: history[:, :, :2]),
        ("prepend_frames", "tail_frames", lambda _: 5),
        ("prepend_frames", "channels", lambda _: 16),
        ("double_pixels", "x", lambda x: x[..., :12]),
        ("depth_to_space", "x", lambda x: x[..., :32]),
        ("depth_to_space", "residual", lambda residual: residual[..., :40]),
        ("transpose_filters", "weight", lambda weight: weight.repeat(1, 1, 2)),
        ("group_norm", "groups", lambda _: 5),
        ("group_norm", "offset", lambda offset: offset[:, :5]),
    ],
)
def test_what_the_kernels_refuse(k, where, name, key, change):
    given = arguments(name, torch.bfloat16, where)
    with pytest.raises(ValueError, match=f"^{key} "):
        call(k, name, given | {key: change(given[key])})


def test_a_single_row_cannot_be_reflected(k, where):
    with pytest.raises(ValueError, match=r"^x .* 2 x 2"):
        call(k, "reflect_pad", arguments("reflect_pad", torch.bfloat16, where, (1, 1, 1, 4, 8)))


@each_op
def test_registration(k, device, name):
    given = tuple(arguments(name, torch.float32, device).values())
    torch.library.opcheck(getattr(k._ops.ops, name).default, given)
