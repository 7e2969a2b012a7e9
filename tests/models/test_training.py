"""Patched models train as the stock ones do, on the backward ops."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn import functional

from tests.accuracy import assert_model_accurate
from tests.backward_kernels import ON_A_GPU, running
from tests.models.subjects import Llama, Ltx, OurOps, patched_copy
from tests.models.workflows import add_lora, assert_gradients_match, each_subject, gradients

STEPS = 32
LLAMA, LTX = Llama(), Ltx()
LLAMA_OPS = {"norm_backward": 5, "rope_qk_backward": 2, "swiglu_backward": 2, "cross_entropy_backward": 1}
# Under a LoRA nothing before the first block's projections has a gradient, so its first norm is missing.
LTX_OPS = {
    "adaln_backward": 4,
    "gated_add_backward": 2,
    "norm_backward": 8,
    "rope_qk_backward": 2,
    "gelu_backward": 2,
}


@pytest.fixture(params=["reference", "emulated", ON_A_GPU])
def device(k, request):
    with running(k, request.param) as device:
        yield device


def backward_counts(call):
    with OurOps() as ops:
        result = call()
    return result, {name: count for name, count in ops.counts.items() if name.endswith("_backward")}


def next_token_loss(model, device):
    tokens = LLAMA.prompt(device, 2)
    return model(tokens, labels=tokens).loss


def flow_loss(model, device):
    prediction = LTX.run(model, device, length=1)
    target = torch.randn(prediction.shape, generator=torch.Generator().manual_seed(3))
    return functional.mse_loss(prediction, target.to(device))


def train(model, loss_of, device, steps):
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model.train(), device)
        loss.backward()
        yield loss.item()
        optimizer.step()


@pytest.mark.parametrize(
    ("subject", "has_lora", "loss_of", "ops"),
    [(LLAMA, False, next_token_loss, LLAMA_OPS), (LTX, True, flow_loss, LTX_OPS)],
    ids=["llama", "ltx-lora"],
)
def test_the_loss_curve_is_the_stock_one(k, device, subject, has_lora, loss_of, ops):
    stock = subject.build(device).requires_grad_()
    if has_lora:
        add_lora(subject, stock, device)
    steps = train(patched_copy(k, stock), loss_of, device, STEPS)
    first, counts = backward_counts(lambda: next(steps))
    ours, expected = [first, *steps], list(train(stock, loss_of, device, STEPS))
    assert counts.pop("lora_linear_backward", 0) == (12 if has_lora and device == "cpu" else 0)
    assert counts == ops
    assert expected[-1] < expected[0] / 2
    assert ours == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("per_token", [False, True])
def test_all_of_ltx_in_bf16(k, device, per_token):
    def flat_gradients(model):
        LTX.run(model.train(), device, length=1, per_token=per_token).float().sin().mean().backward()
        return torch.cat([each.grad.flatten() for each in model.parameters()])

    stock = LTX.build(device, torch.bfloat16).requires_grad_()
    ours, fp32 = patched_copy(k, stock), LTX.build(device, torch.bfloat16).float().requires_grad_()
    result, counts = backward_counts(lambda: flat_gradients(ours))
    assert counts == {**LTX_OPS, "adaln_backward": 5}
    assert_model_accurate(result, flat_gradients(stock), flat_gradients(fp32))


@each_subject
def test_checkpointing(k, device, subject):
    stock = subject.build(device).requires_grad_()
    (getattr(stock, "enable_gradient_checkpointing", None) or stock.gradient_checkpointing_enable)()
    ours = patched_copy(k, stock)
    with OurOps() as ops:
        result = gradients(subject, ours, device)
    assert ops.counts["norm_backward"] >= 8
    assert ops.counts["rope_qk_backward"] == 2
    assert_gradients_match(result, gradients(subject, stock, device))


@each_subject
@pytest.mark.parametrize("runner", ["reference", ON_A_GPU])
def test_a_compiled_model_has_the_backward_ops_in_its_graph(k, subject, runner):
    def noting(graph, inputs):
        seen.extend(str(node.target) for node in graph.graph.nodes)
        return make_boxed_func(graph)

    torch.compiler.reset()
    seen = []
    with running(k, runner) as device:
        stock = subject.build(device).requires_grad_()
        ours = patched_copy(k, stock)
        ours.compile(fullgraph=True, backend=aot_autograd(fw_compiler=noting))
        assert_gradients_match(gradients(subject, ours, device), gradients(subject, stock, device))
    assert sum(".rope_qk_backward" in name for name in seen) == 2
    assert sum(".norm_backward" in name for name in seen) >= 8
