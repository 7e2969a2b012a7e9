"""The fused ops of a decoding step, against fp64 oracles."""

import pytest
import torch
from torch.nn import functional

from tests.accuracy import assert_accurate, poison_next_outputs
from tests.gpu_checks import require_tensor_cores

HEAD_EPS, CAPACITY = 1e-3, 12
ACTIVATIONS = (
    lambda x: x,
    functional.gelu,
    lambda x: functional.gelu(x, approximate="tanh"),
    functional.silu,
)
SILU = 3
STORED = (None, torch.int8, torch.float8_e4m3fn)
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def drawing(dtype, device):
    def draw(*shape, scale=1.0, mean=0.0):
        return (mean + scale * torch.randn(shape, device=device)).to(dtype)

    return draw


def layer(draw, name, features, depth, biased, stored):
    weight, scales = draw(features, depth, scale=depth**-0.5), None
    if stored is not None:  # every code but NaN's
        codes = torch.randint(-128, 128, weight.shape, dtype=torch.int8, device=weight.device)
        scales = draw(features, scale=0.2, mean=1).float() / 80 * depth**-0.5
        scales = scales.to(weight.dtype) if stored == torch.int8 and depth < 100 else scales
        weight = (codes if stored == torch.int8 else codes.masked_fill(codes & 127 == 127, 0)).view(stored)
    return {
        f"{name}weight": weight,
        f"{name}scales": scales,
        f"{name}bias": draw(features) if biased else None,
    }


def adapters(draw, rows, widths, rank):
    lora = (
        (draw(*rows, len(widths) * rank), draw(sum(widths), rank, scale=rank**-0.5)) if rank else (None, None)
    )
    return {"lora_x": lora[0], "lora_weight": lora[1], "settled": not rank}


def linear_arguments(dtype, device, rows=(3,), features=136, depth=72, *, stored=None, rank=0):
    draw = drawing(dtype, device)
    return {
        "x": draw(*rows, depth),
        **layer(draw, "", features, depth, True, stored),
        "gate": draw(1, features),
        "gate_table": draw(features),
        "residual": draw(*rows, features),
        **adapters(draw, rows, [features], rank),
    }


def glu_arguments(
    dtype,
    device,
    rows=(3,),
    features=136,
    depth=72,
    biased=True,
    activation=SILU,
    *,
    stored=None,
    rank=0,
):
    draw = drawing(dtype, device)
    return {
        "x": draw(*rows, depth),
        **layer(draw, "gate_", features, depth, biased, stored),
        **layer(draw, "up_", features, depth, biased, stored),
        "activation": activation,
        **adapters(draw, rows, [features] * 2, rank),
    }


def qkv_arguments(
    dtype, device, batch=3, heads=4, kv_heads=2, size=16, depth=72, biased=True, normed=True, *,
    unit_offset=False, stored=None, rank=0, turning=None,
):  # fmt: skip
    """`normed` may be "wide", for norms that span the heads."""
    draw, widths = drawing(dtype, device), [heads * size, kv_heads * size, kv_heads * size]
    angles = 7 * torch.rand(
        batch, turning or size, device=device
    )  # the halves differ, so that a mix-up shows
    norms = [
        draw(width if normed == "wide" else size, scale=0.3, mean=1) if normed else None for width in widths
    ]
    return {
        "x": draw(batch, depth),
        **layer(draw, "q_", widths[0], depth, biased, stored),
        **layer(draw, "k_", widths[1], depth, biased, stored),
        **layer(draw, "v_", widths[2], depth, biased, stored),
        "q_norm_weight": norms[0],
        "k_norm_weight": norms[1],
        "head_eps": HEAD_EPS,
        "head_unit_offset": unit_offset,
        "cos": angles.cos(),
        "sin": angles.sin(),
        "keys": draw(batch, kv_heads, CAPACITY, size).transpose(1, 2),
        "values": draw(batch, kv_heads, CAPACITY, size).transpose(1, 2),
        "kv_lengths": (11 * torch.arange(batch, device=device) % CAPACITY + 1).int(),
        **adapters(draw, (batch,), widths, rank),
    }


def in_fp64(arguments):
    return {
        name: each.double() if torch.is_tensor(each) and each.is_floating_point() else each
        for name, each in arguments.items()
    }


def norm(x, weight, eps, unit_offset):
    if weight is None:
        return x
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    wide = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (wide * (1 + weight.to(wide.dtype))).to(x.dtype) if unit_offset else weight * wide.to(x.dtype)


def products(a, *names):
    x, outputs, first = a["x"], [], 0
    for index, name in enumerate(names):
        weight, scales = a[f"{name}weight"], a[f"{name}scales"]
        weight = weight if scales is None else (weight.double() * scales.double()[:, None]).to(x.dtype)
        outputs.append(functional.linear(x, weight, a[f"{name}bias"]))
        if a["lora_x"] is not None:
            outputs[-1] += (
                a["lora_x"].chunk(len(names), dim=-1)[index] @ a["lora_weight"][first : first + len(weight)].T
            )
        first += len(weight)
    return outputs


def plain_linear(a):
    return a["residual"] + (a["gate"] + a["gate_table"]) * products(a, "")[0]


def plain_glu(a):
    gate, up = products(a, "gate_", "up_")
    return ACTIVATIONS[a["activation"]](gate) * up


def plain_qkv(a):
    size, turning = a["keys"].shape[3], a["cos"].shape[1]

    def rotated(rows, weight):
        width = size if weight is None else len(weight)
        heads = norm(rows.view(len(rows), -1, width), weight, a["head_eps"], a["head_unit_offset"])
        low, high, rest = heads.view(len(rows), -1, size).split(
            [turning // 2, turning // 2, size - turning], dim=-1
        )
        cos, sin = (a[name][:, None].to(rows.dtype) for name in ("cos", "sin"))
        return torch.cat(
            [torch.cat([low, high], dim=-1) * cos + torch.cat([-high, low], dim=-1) * sin, rest], dim=-1
        )

    q, key, value = products(a, "q_", "k_", "v_")
    return (
        rotated(q, a["q_norm_weight"])[:, None],
        rotated(key, a["k_norm_weight"]),
        value.unflatten(1, (-1, size)),
    )


def check_linear(k, a):
    plain = plain_linear(a)
    poison_next_outputs([plain])
    assert_accurate(
        k.ops.decode.decode_linear(*a.values()), plain, plain_linear(in_fp64(a)), a["x"].shape[-1]
    )


def check_glu(k, a):
    plain = plain_glu(a)
    poison_next_outputs([plain])
    ours = k.ops.decode.decode_glu(*a.values())
    assert_accurate(ours, plain, plain_glu(in_fp64(a)), a["x"].shape[-1])


def check_qkv(k, a):
    """Also that nothing else in the caches changes."""
    before = a["keys"].clone(), a["values"].clone()
    plain, exact = plain_qkv(a), plain_qkv(in_fp64(a))
    poison_next_outputs([plain[0]])
    q = k.ops.decode.decode_qkv(*a.values())
    written = torch.arange(1, CAPACITY + 1, device=q.device) == a["kv_lengths"][:, None]
    inside = written.any(1)
    assert q.is_contiguous()
    assert_accurate(
        (q, a["keys"][written], a["values"][written]),
        *((each[0], each[1][inside], each[2][inside]) for each in (plain, exact)),
        a["x"].shape[-1],
    )
    assert torch.equal(a["keys"][~written], before[0][~written])
    assert torch.equal(a["values"][~written], before[1][~written])


@each_dtype
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(
    ("rows", "features", "depth"),
    [
        ((1,), 8, 64),
        ((3,), 136, 72),
        ((8,), 1536, 576),
        ((9,), 136, 4096),
        ((16,), 1536, 72),
        ((2, 3), 8, 576),
        ((16,), 24, 16384),
        ((3,), 24, 20488),
        ((), 136, 8),
    ],
    ids=str,
)
def test_glu(k, device, dtype, biased, rows, features, depth):
    require_tensor_cores(device, dtype)
    check_glu(k, glu_arguments(dtype, device, rows, features, depth, biased))


@pytest.mark.parametrize("activation", range(SILU))
def test_glu_with_other_activations(k, device, activation):
    check_glu(k, glu_arguments(torch.float16, device, activation=activation))


@each_dtype
@pytest.mark.parametrize(("biased", "normed"), [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize(
    "sizes",  # batch, heads, kv_heads, head_dim, depth
    [
        (1, 4, 2, 16, 64),
        (3, 3, 1, 80, 72),
        (8, 9, 3, 64, 576),
        (9, 4, 2, 128, 4096),
        (16, 2, 2, 256, 576),
        (1, 32, 8, 128, 72),
    ],
    ids=str,
)
def test_qkv(k, device, dtype, biased, normed, sizes):
    require_tensor_cores(device, dtype)
    check_qkv(k, qkv_arguments(dtype, device, *sizes, biased, normed))


def check_all(k, dtype, device, batch, depth, **options):
    check_linear(k, linear_arguments(dtype, device, (batch,), 136, depth, **options))
    check_glu(k, glu_arguments(dtype, device, (batch,), 72, depth, **options))
    for normed in (False, True):
        check_qkv(k, qkv_arguments(dtype, device, batch, depth=depth, normed=normed, **options))


@each_dtype
@pytest.mark.parametrize("stored", STORED, ids=str)
@pytest.mark.parametrize(
    ("batch", "depth", "rank"),
    [(1, 80, 0), (5, 4112, 16), (16, 2064, 264), (8, 576, 0), (17, 80, 8), (40, 2064, 72), (256, 576, 0)],
)
def test_adapters_stored_weights_and_large_batches(k, device, dtype, stored, batch, depth, rank):
    require_tensor_cores(device, dtype)
    check_all(k, dtype, device, batch, depth, stored=stored, rank=rank)


@pytest.mark.parametrize(("normed", "turning"), [("wide", None), (False, 96), (True, 2), ("wide", 64)])
@pytest.mark.parametrize("batch", [3, 20])
def test_norms_that_span_the_heads_and_partial_rope(k, device, normed, turning, batch):
    options = {"normed": normed, "turning": turning, "unit_offset": batch == 3}
    check_qkv(k, qkv_arguments(torch.float16, device, batch, 9, 3, 128, **options))


def test_the_reference_takes_fp32(k):
    check_glu(k, glu_arguments(torch.float32, "cpu"))
    check_qkv(k, qkv_arguments(torch.float32, "cpu"))


@pytest.mark.parametrize("normed", [False, True])
def test_a_position_outside_the_cache_writes_nothing(k, device, normed):
    a = qkv_arguments(torch.float16, device, batch=6, normed=normed)
    a["kv_lengths"] = a["kv_lengths"].new_tensor([0, CAPACITY + 1, CAPACITY, -3, 2**31 - 1, -(2**31)])
    surroundings = torch.ones(2, 6, CAPACITY + 8, 2, 16, dtype=torch.float16, device=device)
    a["keys"], a["values"] = surroundings[:, :, 4:-4]
    check_qkv(k, a)
    assert (surroundings[:, :, :4] == 1).all()
    assert (surroundings[:, :, -4:] == 1).all()


@pytest.mark.parametrize("normed", [False, True])
def test_views(k, device, normed):
    """Caches of two layouts, one table for the batch, and one length."""
    a = qkv_arguments(torch.float16, device, normed=normed)
    a["keys"] = a["keys"].contiguous()
    a["values"] = a["values"].new_ones(CAPACITY, 6, 2, 48)[:, ::2, :, 16:32].transpose(0, 1)
    a["cos"], a["sin"] = a["cos"][:1], a["sin"][1:2]
    a["kv_lengths"] = a["kv_lengths"].new_tensor([5]).expand(3)
    check_qkv(k, a)


def test_weights_and_tables_cut_from_wider_ones(k, device):
    def widened(tensor):
        return torch.cat([tensor, tensor.flip(1)], dim=1)[:, : tensor.shape[1]]

    a, b = glu_arguments(torch.float16, device), qkv_arguments(torch.float16, device)
    check_glu(k, {**a, "up_weight": widened(a["up_weight"])})
    check_qkv(k, {**b, **{name: widened(b[name]) for name in ("k_weight", "cos", "sin")}})


def test_misaligned_and_transposed_weights(k, device):
    def misaligned(weight):
        return functional.pad(weight.flatten(), (1, 0))[1:].view_as(weight)

    a, b = glu_arguments(torch.float16, device), qkv_arguments(torch.float16, device)
    check_glu(k, {**a, "up_weight": a["up_weight"].T.contiguous().T})
    check_qkv(k, {**b, "k_weight": misaligned(b["k_weight"])})


OPS = {"decode_linear": linear_arguments, "decode_glu": glu_arguments, "decode_qkv": qkv_arguments}


@pytest.mark.parametrize("name", OPS)
def test_opcheck(k, device, name):
    arguments = tuple(OPS[name](torch.float16, device).values())
    torch.library.opcheck(getattr(k._ops.ops, name).default, (*arguments, 0))


@pytest.mark.parametrize("name", OPS)
def test_gradients_are_refused(k, device, name):
    a = OPS[name](torch.float16, device)
    a["x"].requires_grad_()
    with pytest.raises(NotImplementedError, match="has no gradient"):
        getattr(k.ops.decode, name)(*a.values()).sum().backward()


def other_dtype(tensor):
    return tensor.bfloat16()


def shorter(tensor):
    return tensor[:-1]


def narrower(tensor):
    return tensor[..., :-8]


@pytest.mark.parametrize(
    ("name", "argument", "spoil"),
    [
        ("decode_glu", "gate_weight", narrower),
        ("decode_glu", "gate_bias", shorter),
        ("decode_glu", "up_weight", shorter),
        ("decode_glu", "up_bias", other_dtype),
        ("decode_glu", "up_weight", lambda weight: weight.to(torch.int8)),
        ("decode_glu", "activation", lambda _: 4),
        ("decode_qkv", "q_weight", other_dtype),
        ("decode_qkv", "k_weight", narrower),
        ("decode_qkv", "v_weight", shorter),
        ("decode_qkv", "v_bias", shorter),
        ("decode_qkv", "q_norm_weight", lambda _: None),
        ("decode_qkv", "k_norm_weight", shorter),
        ("decode_qkv", "cos", shorter),
        ("decode_qkv", "sin", other_dtype),
        ("decode_qkv", "keys", shorter),
        ("decode_qkv", "values", narrower),
        ("decode_qkv", "kv_lengths", shorter),
        ("decode_qkv", "kv_lengths", lambda lengths: lengths.long()),
    ],
)
def test_a_wrong_argument_is_named(k, device, name, argument, spoil):
    a = OPS[name](torch.float16, device)
    with pytest.raises(ValueError, match=rf"\b{argument}\b"):
        getattr(k.ops.decode, name)(*{**a, argument: spoil(a[argument])}.values())


@pytest.mark.parametrize(
    ("name", "sizes", "argument"),
    [
        *((name, {"depth": 68}, "x") for name in OPS),
        ("decode_glu", {"rows": (257,)}, "x"),
        ("decode_qkv", {"batch": 257}, "x"),
        ("decode_qkv", {"size": 24}, "keys"),
        ("decode_qkv", {"size": 272}, "keys"),
    ],
    ids=str,
)
def test_sizes_that_the_kernels_do_not_take(k, device, name, sizes, argument):
    with pytest.raises(ValueError, match=f"^{argument} "):
        getattr(k.ops.decode, name)(*OPS[name](torch.float16, device, **sizes).values())
