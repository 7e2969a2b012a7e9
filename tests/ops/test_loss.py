"""Cross-entropy and its gradient against fp64."""

import contextlib
import functools
import math

import pytest
import torch
from torch.nn import functional

from tests.accuracy import assert_accurate, poison_next_outputs
from tests.emulator import Emulated

EMULATED = Emulated(
    ["cross_entropy", "cross_entropy_backward"],
    ["torch-ext/bindings/loss.cpp", "kernel_src/rowwise/cross_entropy.cu"],
)


@pytest.fixture(params=["reference", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(k, request):
    with EMULATED.running(k) if request.param == "emulated" else contextlib.nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"


def with_gradient(loss_of, logits, weights):
    logits = logits.detach().requires_grad_()
    poison_next_outputs([logits])
    losses = loss_of(logits)
    return losses.detach(), *torch.autograd.grad(losses, logits, weights.to(losses.dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("classes", "ignored"), [(1, -100), (769, 3), (32_008, -100)])
def test_losses_and_gradients(k, device, dtype, classes, ignored):
    logits, weights = (8 * torch.randn(5, classes, device=device)).to(dtype), torch.randn(5, device=device)
    labels = torch.tensor([0, ignored, classes - 1, classes // 2, 0], device=device)
    logits[4, 1::2] = -math.inf

    def plain(wide):
        return lambda x: functional.cross_entropy(x.to(wide), labels, ignore_index=ignored, reduction="none")

    ours = with_gradient(lambda x: k.ops.loss.cross_entropy(x, labels, ignored)[0], logits, weights)
    exact = with_gradient(plain(torch.float64), logits.double(), weights)
    assert_accurate(ours, with_gradient(plain(torch.float32), logits, weights), exact, classes)
    assert not ours[1][1].any()


def test_huge_logits(k, device):
    logits = torch.tensor([[3e4, 3e4, -6e4, 0.0] * 2], dtype=torch.float16, device=device)
    losses, _ = k.ops.loss.cross_entropy(logits, torch.tensor([1], device=device), -100)
    assert losses.item() == pytest.approx(math.log(4))


@pytest.mark.parametrize("label", [-1, 8, 2**40])
def test_a_label_that_is_no_class_is_not_silent(k, device, request, label):
    inputs = torch.zeros(1, 8, device=device), torch.tensor([label], device=device), -100
    if request.node.callspec.params["device"] == "reference":
        with pytest.raises(IndexError):
            k.ops.loss.cross_entropy(*inputs)
    else:
        assert k.ops.loss.cross_entropy(*inputs)[0].isnan().all()


@pytest.mark.parametrize("label", [-1, 8])
def test_a_models_loss_stops_at_a_label_that_is_no_class(k, label):
    """On a GPU that ends the CUDA context, as it does in the stock model."""
    loss_of = functools.partial(k.fused.loss.next_token_loss, torch.zeros(1, 4, 8), remake=None)
    with EMULATED.running(k):
        assert loss_of(torch.tensor([[label, 0, -100, 7]])).item() == pytest.approx(math.log(8))
        with pytest.raises(RuntimeError, match=r"^labels must be"):
            loss_of(torch.tensor([[0, label, -100, 7]]))


@pytest.mark.gpu
def test_offsets_past_2_to_the_31(k, require_memory):
    require_memory(12)
    logits = torch.randn(2**14 + 1, 2**17, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    labels, last = torch.full((len(logits),), 5, device="cuda"), logits[-1:].detach().float().requires_grad_()
    losses, expected = (
        k.ops.loss.cross_entropy(logits, labels, -100)[0],
        functional.cross_entropy(last, labels[:1]),
    )
    (losses.sum() + expected).backward()
    torch.testing.assert_close((losses[-1], logits.grad[-1:]), (expected, last.grad.bfloat16()))
