"""The two fused ops of a decoding step, against fp64 oracles."""

import pytest
import torch
from torch.nn import functional

from tests.accuracy import assert_accurate, poison_next_outputs
from tests.gpu_checks import require_tensor_cores

EPS, HEAD_EPS, CAPACITY = 1e-5, 1e-3, 12
ACTIVATIONS = (
    lambda x: x,
    functional.gelu,
    lambda x: functional.gelu(x, approximate="tanh"),
    functional.silu,
)
SILU = 3
each_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def drawing(dtype, device):
    def draw(*shape, scale=1.0, mean=0.0):
        return (mean + scale * torch.randn(shape, device=device)).to(dtype)

    return draw


def normed_input(draw, rows, depth):
    return {"x": draw(*rows, depth, scale=3), "norm_weight": draw(depth, scale=0.3, mean=1), "eps": EPS}


def layer(draw, name, features, depth, biased):
    weight = draw(features, depth, scale=depth**-0.5)
    return {f"{name}_weight": weight, f"{name}_bias": draw(features) if biased else None}


def glu_arguments(dtype, device, rows=(3,), features=136, depth=72, biased=True, activation=SILU):
    draw = drawing(dtype, device)
    return {
        **normed_input(draw, rows, depth),
        **layer(draw, "gate", features, depth, biased),
        **layer(draw, "up", features, depth, biased),
        "activation": activation,
    }


def qkv_arguments(dtype, device, batch=3, heads=4, kv_heads=2, size=16, depth=72, biased=True, normed=True):
    draw = drawing(dtype, device)
    angles = 7 * torch.rand(batch, size, device=device)  # the halves differ, so that a mix-up shows
    return {
        **normed_input(draw, (batch,), depth),
        **layer(draw, "q", heads * size, depth, biased),
        **layer(draw, "k", kv_heads * size, depth, biased),
        **layer(draw, "v", kv_heads * size, depth, biased),
        "q_norm_weight": draw(size, scale=0.3, mean=1) if normed else None,
        "k_norm_weight": draw(size, scale=0.3, mean=1) if normed else None,
        "head_eps": HEAD_EPS,
        "cos": angles.cos().to(dtype),
        "sin": angles.sin().to(dtype),
        "keys": draw(batch, kv_heads, CAPACITY, size).transpose(1, 2),
        "values": draw(batch, kv_heads, CAPACITY, size).transpose(1, 2),
        "kv_lengths": (11 * torch.arange(batch, device=device) % CAPACITY + 1).int(),
    }


def in_fp64(arguments):
    return {
        name: each.double() if torch.is_tensor(each) and each.is_floating_point() else each
        for name, each in arguments.items()
    }


def norm(x, weight, eps):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return weight * (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def products(a, *names):
    x = norm(a["x"], a["norm_weight"], a["eps"])
    return [functional.linear(x, a[f"{name}_weight"], a[f"{name}_bias"]) for name in names]


def plain_glu(a):
    gate, up = products(a, "gate", "up")
    return ACTIVATIONS[a["activation"]](gate) * up


def plain_qkv(a):
    def rotated(heads, weight):
        heads = heads if weight is None else norm(heads, weight, a["head_eps"])
        low, high = heads.chunk(2, dim=-1)
        return heads * a["cos"][:, None] + torch.cat([-high, low], dim=-1) * a["sin"][:, None]

    q, key, value = (each.unflatten(1, (-1, a["keys"].shape[3])) for each in products(a, *"qkv"))
    return rotated(q, a["q_norm_weight"])[:, None], rotated(key, a["k_norm_weight"]), value


def check_glu(k, a):
    plain = plain_glu(a)
    poison_next_outputs([plain])
    ours = k.ops.decode.norm_linear_glu(*a.values())
    assert_accurate(ours, plain, plain_glu(in_fp64(a)), a["x"].shape[-1])


def check_qkv(k, a):
    """Also that nothing else in the caches changes."""
    before = a["keys"].clone(), a["values"].clone()
    plain, exact = plain_qkv(a), plain_qkv(in_fp64(a))
    poison_next_outputs([plain[0]])
    q = k.ops.decode.norm_qkv_append(*a.values())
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


def test_squares_past_the_range_of_fp16(k, device):
    for check, arguments in ((check_glu, glu_arguments), (check_qkv, qkv_arguments)):
        a = arguments(torch.float16, device)
        a["x"][0] = 26000
        a["x"][1] = 0
        check(k, a)


OPS = {"norm_linear_glu": glu_arguments, "norm_qkv_append": qkv_arguments}


@pytest.mark.parametrize("name", OPS)
def test_opcheck(k, device, name):
    arguments = tuple(OPS[name](torch.float16, device).values())
    torch.library.opcheck(getattr(k._ops.ops, name).default, arguments)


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
        *((name, "norm_weight", spoil) for name in OPS for spoil in (other_dtype, shorter)),
        ("norm_linear_glu", "gate_weight", narrower),
        ("norm_linear_glu", "gate_bias", shorter),
        ("norm_linear_glu", "up_weight", shorter),
        ("norm_linear_glu", "up_bias", other_dtype),
        ("norm_linear_glu", "activation", lambda _: 4),
        ("norm_qkv_append", "q_weight", other_dtype),
        ("norm_qkv_append", "k_weight", narrower),
        ("norm_qkv_append", "v_weight", shorter),
        ("norm_qkv_append", "v_bias", shorter),
        ("norm_qkv_append", "q_norm_weight", lambda _: None),
        ("norm_qkv_append", "k_norm_weight", shorter),
        ("norm_qkv_append", "cos", shorter),
        ("norm_qkv_append", "sin", other_dtype),
        ("norm_qkv_append", "keys", shorter),
        ("norm_qkv_append", "values", narrower),
        ("norm_qkv_append", "kv_lengths", shorter),
        ("norm_qkv_append", "kv_lengths", lambda lengths: lengths.long()),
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
        ("norm_linear_glu", {"rows": (17,)}, "x"),
        ("norm_qkv_append", {"batch": 17}, "x"),
        ("norm_qkv_append", {"size": 24}, "keys"),
        ("norm_qkv_append", {"size": 272}, "keys"),
    ],
    ids=str,
)
def test_sizes_that_the_kernels_do_not_take(k, device, name, sizes, argument):
    with pytest.raises(ValueError, match=f"^{argument} "):
        getattr(k.ops.decode, name)(*OPS[name](torch.float16, device, **sizes).values())
