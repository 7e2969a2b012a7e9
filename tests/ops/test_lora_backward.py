"""The gradients of adapted layers, against fp64 autograd through what PEFT computes."""

import itertools

import pytest
import torch
from torch.nn.functional import linear

from tests.accuracy import assert_accurate, poison_next_outputs
from tests.emulator import Emulated
from tests.gpu_checks import assert_repeats, assert_replays, on_the_gpu
from tests.ops.linear_forms import COOPERATIVE_M

THIN_GEMMS = Emulated(
    ["lora_linear_backward"],
    [
        *(f"torch-ext/bindings/{each}.cpp" for each in ("lora_backward", "weights")),
        *(f"kernel_src/gemm/{each}" for each in ("linear.cpp", "plan.cpp", "sm90_thin.cu")),
        "kernel_src/rowwise/convert.cu",
        "tests/emulator/tensor_map.cpp",
    ],
)
# The leading sizes, K, and each layer's N with the ranks of its adapters.
SMALL = [
    ((1,), 8, [(8, [1])]),
    ((2, 5), 48, [(32, [8])]),
    ((1, 300), 144, [(256, [72]), (72, [])]),
    ((2, 213), 272, [(144, [4, 9]), (144, [61, 5, 70]), (56, [3, 3])]),
    ((1100,), 64, [(1096, [16]), (8, [16]), (8, [16])]),
]
LARGE = [
    ((2, 2688), 2048, [(2048, [64])] * 3),
    ((1, 128), 2048, [(2048, [64])] * 2),
    ((2, 2048), 4096, [(4096, [16]), (1024, [16]), (1024, [16])]),
    ((3000,), 8192, [(512, [384])]),
    *(((2, m), 2192, [(8208, [40])]) for m in COOPERATIVE_M),
    *(((m,), 2048, [(264, [8])]) for m in (2048, 2600, 2800, 3000)),
]
each_size = pytest.mark.parametrize(
    "sizes", [*SMALL, *(pytest.param(each, marks=pytest.mark.gpu) for each in LARGE)], ids=str
)
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


class Layers:
    def __init__(self, sizes, dtype, device, adapter_dtype=torch.float32):
        if device == "cpu" and sizes in LARGE:
            pytest.skip("too large for the CPU")
        leading, inner, layers = sizes

        def new(*shape, dtype=dtype):
            return torch.randn(shape, device=device).to(dtype)

        self.x, self.grads = new(*leading, inner), [new(*leading, n) for n, _ in layers]
        self.weights, self.counts = [new(n, inner) for n, _ in layers], [len(each) for _, each in layers]
        self.ups = [(new(n, rank) / 8).to(adapter_dtype) for n, ranks in layers for rank in ranks]
        self.downs = [(new(rank, inner) / 8).to(adapter_dtype) for _, ranks in layers for rank in ranks]
        self.scales = [2.0 ** -(index % 3 + 2) for index in range(len(self.ups))]
        self.all_wanted = [1, 0, *[1] * 2 * len(self.ups)]

    def operands(self, k, on_device=False):
        device_scales = [torch.tensor(each, device=self.x.device) for each in self.scales if on_device]
        shares = [1.0] * len(self.scales) if on_device else self.scales, device_scales, self.counts
        down, up, *_, thin = k.ops.lora.lora_linear(
            self.x, None, self.weights, [], self.downs, self.ups, *shares
        )
        return [self.grads, self.x, thin, down, up, self.weights, self.ups, self.downs, *shares]

    @torch.enable_grad()
    def by_autograd(self, dtype):
        x, *matrices = inputs = [each.to(dtype).detach().requires_grad_() for each in self.inputs()]
        adapters = iter(zip(matrices, matrices[len(self.ups) :], self.scales, strict=False))
        outputs = [
            linear(x, weight.to(dtype))
            + sum(
                linear(linear(x, down), up) * scale for up, down, scale in itertools.islice(adapters, count)
            )
            for weight, count in zip(self.weights, self.counts, strict=True)
        ]
        return torch.autograd.grad(outputs, inputs, [each.to(dtype) for each in self.grads])

    def inputs(self):
        return [self.x, *self.ups, *self.downs]


@pytest.fixture(autouse=True)
def without_gradients():
    """With them, the call runs the reference."""
    with torch.no_grad():
        yield


@each_size
@each_dtype
@pytest.mark.parametrize("is_fp32", [False, True])
def test_accuracy(k, fp8_device, sizes, dtype, is_fp32):
    layers = Layers(sizes, dtype, fp8_device, torch.float32 if is_fp32 else dtype)
    operands = layers.operands(k, on_device=is_fp32)
    poison_next_outputs(layers.inputs(), 2)
    results = k.ops.lora.lora_linear_backward(*operands, layers.all_wanted)
    plain = [each.to(own.dtype) for each, own in zip(layers.by_autograd(dtype), layers.inputs(), strict=True)]
    exact = layers.by_autograd(torch.float64)
    for got, usual, oracle in zip(results, plain, exact, strict=True):
        assert got.is_contiguous()
        if got.numel() > 8:  # or the largest error says too little
            assert_accurate(got, usual, oracle)
        assert (got - oracle).norm() <= 2 * torch.finfo(dtype).eps * oracle.norm()


@each_size
@on_the_gpu
def test_the_layers_sum_is_rounded_before_it_gains_the_adapters(k, fp8_device, sizes):
    """The operands are small integers, so every sum is exact in fp32, and only the roundings can differ."""
    layers = Layers(sizes, torch.bfloat16, fp8_device)
    for each in (*layers.grads, *layers.weights):
        each.copy_(torch.randint_like(each, -12, 13))
    for each in (*layers.ups, *layers.downs):
        each.copy_(torch.randint_like(each, -1, 2))
    operands = layers.operands(k)
    down, up = operands[3].double(), operands[4].double()
    grad_x, grad_thin = k.ops.lora.lora_linear_backward(*operands, [1, 1, *[0] * 2 * len(layers.ups)])
    ups = up.split([len(each) for each in layers.weights])
    thins = [grad.double() @ own for grad, own in zip(layers.grads, ups, strict=True)]
    assert torch.equal(grad_thin, torch.cat(thins, dim=-1).bfloat16())
    own = sum(grad.double() @ each.double() for grad, each in zip(layers.grads, layers.weights, strict=True))
    assert torch.equal(grad_x, (own.bfloat16() + grad_thin.double() @ down).bfloat16())


@pytest.mark.parametrize("reverse", [False, True])
def test_the_thin_gemms_emulated(k, reverse):
    """Clusters split K, and each layer's second adapter starts inside a vector."""
    layers = Layers(((520,), 24, [(136, [3, 66]), (8, [2, 5])]), torch.float16, "cpu")
    operands = layers.operands(k, on_device=reverse)
    with THIN_GEMMS.running(k, reverse=reverse, prompt=reverse, multiprocessors=16):
        results = k.ops.lora.lora_linear_backward(*operands, [0, *layers.all_wanted[1:]])
    for got, exact in zip(results, layers.by_autograd(torch.float64)[1:], strict=True):
        assert (got - exact).norm() <= 2**-9 * exact.norm()


@pytest.mark.parametrize("first", range(3))
def test_only_what_is_wanted_comes_back(k, fp8_device, first):
    layers = Layers(SMALL[3], torch.bfloat16, fp8_device)
    operands, count = layers.operands(k), 2 + 2 * len(layers.ups)
    every = k.ops.lora.lora_linear_backward(*operands, [1] * count)
    wanted = [index % 3 == first for index in range(count)]
    some = k.ops.lora.lora_linear_backward(*operands, wanted)
    torch.testing.assert_close(some, list(itertools.compress(every, wanted)))


def test_projections_that_were_given_pass_nothing_on_to_x(k, fp8_device):
    layers = Layers(SMALL[2], torch.bfloat16, fp8_device)
    grads, _, *others = layers.operands(k)
    (grad_x,) = k.ops.lora.lora_linear_backward(grads, None, *others, [1, 0, 0, 0])
    plain, exact = (
        sum(grad.to(dtype) @ weight.to(dtype) for grad, weight in zip(grads, layers.weights, strict=True))
        for dtype in (torch.bfloat16, torch.float64)
    )
    assert_accurate(grad_x, plain, exact)
    with pytest.raises(ValueError, match="x must be given"):
        k.ops.lora.lora_linear_backward(grads, None, *others, [1, 0, 0, 1])
    with pytest.raises(ValueError, match="wanted must have one for each"):
        k.ops.lora.lora_linear_backward(grads, None, *others, [1])


def test_any_strides(k, fp8_device):
    layers = Layers(SMALL[2], torch.bfloat16, fp8_device)
    layers.grads[0] = layers.grads[0][:1, :1, :1].expand_as(layers.grads[0])
    layers.grads[1] = torch.cat([layers.grads[1].new_ones(1), layers.grads[1].flatten()])[1:].view(1, 300, -1)
    layers.weights[0], layers.x = layers.weights[0].t().contiguous().t(), layers.x.tile(2)[..., 144:]
    results = k.ops.lora.lora_linear_backward(*layers.operands(k), layers.all_wanted)
    for got, exact in zip(results, layers.by_autograd(torch.float64), strict=True):
        assert (got - exact).norm() <= 2**-6 * exact.norm()


def test_the_fake_agrees(k):
    layers = Layers(SMALL[3], torch.bfloat16, "cpu")
    op, arguments = k._ops.ops.lora_linear_backward.default, (*layers.operands(k), layers.all_wanted)
    assert set(torch.library.opcheck(op, arguments, test_utils="test_faketensor").values()) == {"SUCCESS"}


@pytest.mark.parametrize("sizes", [SMALL[3], LARGE[0]], ids=str)
@on_the_gpu
def test_it_repeats_and_replays(k, fp8_device, sizes):
    layers = Layers(sizes, torch.bfloat16, fp8_device)
    grads, *others = layers.operands(k)

    def call(*grads):
        return k.ops.lora.lora_linear_backward(grads, *others, layers.all_wanted)

    assert_repeats(call, grads)
    assert_replays(call, grads, [torch.randn_like(each) for each in grads])
