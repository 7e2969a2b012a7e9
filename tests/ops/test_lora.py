"""Adapters as further steps along K, in every form of the 16-bit and the FP8 GEMM."""

import pytest
import torch
from torch.nn.functional import linear

from tests.accuracy import assert_accurate, poison_next_outputs
from tests.gpu_checks import assert_repeats, assert_replays
from tests.ops import fp8_forms
from tests.ops.fp8_forms import assert_rounded, exact_gemm, plain_gemm
from tests.ops.linear_forms import COOPERATIVE_M, GELU, SILU
from tests.ops.row_ops import EXACT, PLAIN

# Samples, tokens, N, K and the rank. The first N's projections share work units, and the second's do not.
SMALL = [(2, 5, 48, 32, 8), (1, 300, 256, 144, 72), (2, 213, 144, 272, 200)]
LARGE = [
    (2, 2688, 2048, 512, 64),
    (2, 1500, 2048, 256, 384),
    *((2, m, 2192, 8208, 400) for m in COOPERATIVE_M),
]
each_size = pytest.mark.parametrize(
    "sizes", [*SMALL, *(pytest.param(each, marks=pytest.mark.gpu) for each in LARGE)], ids=str
)
E4M3 = torch.float8_e4m3fn
LAYERS = {"bias": 1, "gated": 1, "to-fp8": 1, "swiglu": 2, "kv": 2, "qkv": 3}


def draw_lora(sizes, widths, dtype, device):
    """Returns the op's two operands, and each layer's own pair."""
    if device == "cpu" and sizes in LARGE:
        pytest.skip("too large for the CPU")
    batch, tokens, _, _, rank = sizes
    x = torch.randn(batch, tokens, len(widths) * rank, device=device).to(dtype)
    weight = (torch.randn(sum(widths), rank, device=device) / rank**0.5).to(dtype)
    return (x, weight), list(zip(x.split(rank, dim=-1), weight.split(widths), strict=True))


def sixteen_bit_call(k, name, x, layers, extras, lora):
    ops, operands = k.ops.gemm, [x, *(each for layer in layers for each in layer)]
    if name in ("kv", "qkv"):
        return getattr(ops, f"linear_{name}")(*operands, *lora)
    if name == "swiglu":
        return ops.linear_glu(*operands, SILU, *lora)
    return ops.linear_op(*operands, *((GELU, *extras) if name == "gated" else (0, None, None, None)), *lora)


def formula_of(name):
    return fp8_forms.BY_NAME["qkv" if name == "kv" else name].formula


def sixteen_bit_inputs(name, sizes, dtype, device):
    batch, tokens, n, inner, _ = sizes
    widths = [n, n, n // 24 * 8 + 8][: LAYERS[name]]
    lora, pairs = draw_lora(sizes, widths, dtype, device)

    def new(*shape, scale=1.0):
        return (torch.randn(shape, device=device) * scale).to(dtype)

    layers = [(new(each, inner, scale=inner**-0.5), new(each)) for each in widths]
    return new(batch, tokens, inner), layers, (new(batch, 1, n), new(n), new(batch, tokens, n)), lora, pairs


def check_sixteen_bits(k, name, dtype, sizes, device):
    x, layers, extras, lora, pairs = sixteen_bit_inputs(name, sizes, dtype, device)

    def expected(functions, widen):
        outputs = [
            linear(widen(x), *map(widen, layer)) + linear(*map(widen, pair))
            for layer, pair in zip(layers, pairs, strict=True)
        ]
        return formula_of(name)(functions, outputs, *map(widen, extras))

    plain = expected(PLAIN, lambda each: each)
    poison_next_outputs([extras[-1]])
    result = sixteen_bit_call(k, name, x, layers, extras, lora)
    assert_accurate(result, plain, expected(EXACT, torch.Tensor.double), longest_sum=sizes[3])


@each_size
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "to-fp8"])
def test_sixteen_bits(k, tensor_cores, name, sizes):
    check_sixteen_bits(k, name, tensor_cores.dtype, sizes, tensor_cores.device)


@each_size
@pytest.mark.parametrize("is_stored", [False, True], ids=["scaled", "stored"])
@pytest.mark.parametrize("form", fp8_forms.FORMS, ids=lambda form: form.name)
def test_fp8(k, fp8_device, form, is_stored, sizes):
    """One row of the weights is zeros, whose scale has no finite inverse to spare; one of x is, too."""
    dtype = torch.float16 if is_stored else torch.bfloat16
    widths = [sizes[2], sizes[2], sizes[2] // 24 * 8 + 8][: LAYERS[form.name]]
    lora, pairs = draw_lora(sizes, widths, dtype, fp8_device)
    if form.name == "to-fp8":
        lora[0][0, 1] *= 300  # an adapter that outweighs the base must not saturate the output
    inputs = fp8_forms.Inputs.draw(k, sizes[:4], dtype, fp8_device)
    layers = inputs.layers[: len(widths)]
    for values, scales, norms in (layers[0][0], [each[0] for each in inputs.x]):
        values.view(torch.uint8)[2], scales[2], norms[2] = 0, torch.finfo(torch.float32).tiny, 0
    given = layers
    if is_stored:
        stored = [(fp8_forms.restored(*weight).to(E4M3), bias.to(E4M3)) for weight, bias in layers]
        given = [((weight, None, None), bias) for weight, bias in stored]
        layers = [
            ((weight, torch.ones(len(bias), device=fp8_device)), bias.to(dtype)) for weight, bias in stored
        ]

    plain = [plain_gemm(inputs.x, *layer) + linear(*pair) for layer, pair in zip(layers, pairs, strict=True)]
    exact = [
        exact_gemm(inputs.x, *layer) + linear(*(each.double() for each in pair))
        for layer, pair in zip(layers, pairs, strict=True)
    ]
    plain = form.formula(PLAIN, plain, *inputs.extras)
    exact = form.formula(EXACT, exact, *(each.double() for each in inputs.extras))
    result = form.call(k, inputs._replace(layers=given, lora=lora))
    if form.name != "to-fp8":
        return assert_accurate(result, plain, exact, longest_sum=sizes[3])
    largest = exact.abs().amax(-1, keepdim=True)
    slack = (plain.double() - exact).abs().amax(-1, keepdim=True) + torch.finfo(dtype).eps * largest
    return assert_rounded(*result, exact, slack)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("lora_x", lambda x, weight: (None, weight)),
        ("lora_x", lambda x, weight: (x[..., :8], weight)),
        ("lora_x", lambda x, weight: (x.half(), weight)),
        ("lora_weight", lambda x, weight: (x, weight[:-8])),
        ("lora_weight", lambda x, weight: (x[..., :8], weight[:, :4])),
    ],
)
def test_a_wrong_operand_is_named(k, fp8_device, name, spoil):
    x, layers, extras, lora, _ = sixteen_bit_inputs("kv", SMALL[0], torch.bfloat16, fp8_device)
    with pytest.raises(ValueError, match=rf"\b{name} "):
        sixteen_bit_call(k, "kv", x, layers, extras, spoil(*lora))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("sizes", [LARGE[1], LARGE[2]], ids=str)
def test_it_replays_and_repeats(k, fp8_device, sizes):
    x, layers, extras, lora, _ = sixteen_bit_inputs("gated", sizes, torch.bfloat16, fp8_device)
    inputs = fp8_forms.Inputs.draw(k, sizes[:4], torch.bfloat16, fp8_device)

    def call(*operands):
        in_fp8 = fp8_forms.BY_NAME["gated"].call(k, inputs._replace(lora=operands))
        return sixteen_bit_call(k, "gated", x, layers, extras, operands), in_fp8

    assert_replays(call, lora, [torch.randn_like(each) for each in lora])
    assert_repeats(call, lora)


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@each_size
def test_in_training_a_layer_is_rounded_before_it_gains_its_adapter(k, fp8_device, sizes, dtype, layers):
    """The operands are small integers, so every sum is exact in fp32, and only the roundings can differ."""

    def integers(*shape, largest):
        return torch.randint(-largest, largest + 1, shape, device=fp8_device).float()

    if fp8_device == "cpu" and sizes in LARGE:
        pytest.skip("too large for the CPU")
    batch, tokens, n, inner, rank = sizes
    largest = 15 if inner > 1000 else 30
    widths, x = [n, n, n // 24 * 8 + 8][:layers], integers(batch, tokens, inner, largest=largest).to(dtype)
    weights = [integers(each, inner, largest=largest).to(dtype) for each in widths]
    biases = [integers(each, largest=2000).to(dtype) for each in widths if layers != 2]
    downs = [integers(rank, inner, largest=1) for _ in widths]
    ups = [integers(each, rank, largest=1) for each in widths]
    operands = weights, biases, downs, ups, [1 / 64] * layers, [], [1] * layers
    _, _, *outputs, thin = k.ops.lora.lora_linear(x, None, *operands)
    assert torch.equal(thin, linear(x.double(), torch.cat(downs).double()).to(dtype))
    assert all(map(torch.equal, k.ops.lora.lora_linear(x, thin, *operands)[2:], outputs))
    for index, out in enumerate(outputs):
        own = linear(x.double(), weights[index].double(), biases[index].double() if biases else None)
        update = linear(thin.chunk(layers, dim=-1)[index].double(), ups[index].double()) / 64
        assert torch.equal(out, (own.to(dtype) + update).to(dtype))
        assert not torch.equal(out, (own + update).to(dtype))
