"""`report.counting()`."""

import contextlib

import pytest
import torch
from peft import inject_adapter_in_model
from torch.utils._python_dispatch import _get_current_dispatch_mode

from tests.models.subjects import Llama, Ltx, counted
from tests.models.workflows import each_subject, lora_config

LTX, LLAMA = Ltx(), Llama()


@each_subject
@torch.no_grad()
def test_counting_sees_every_kernel_and_changes_no_result(k, device, subject):
    model = subject.build(device)
    report = k.patch(model)
    expected, ops = counted(lambda: subject.run(model, device))
    assert report.counts is None
    assert "Kernels:" not in str(report)
    with report.counting() as counts:
        result = subject.run(model, device)
    subject.run(model, device)
    assert torch.equal(result, expected)
    assert counts.kernels == ops
    assert report.counts is counts
    assert f"\nKernels: {ops.total()} (" in str(report)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_all_of_a_layers_work_as_fallbacks(k, device, mode, implementation):
    model = Llama(attn_implementation=implementation).build(device).double()  # no kernel takes fp64
    report = k.patch(model)
    with mode(), report.counting() as counts:
        LLAMA.run(model, device)
    assert not counts.kernels
    # The head's GEMM is in no patched module.
    assert counts.fallbacks == {"product": 14, "attention": 2, "norm": 5, "activation": 2}
    assert str(report).endswith(
        "Kernels: 0.\nFallbacks to PyTorch: 23 (product 14, norm 5, attention 2, activation 2)."
    )


@torch.no_grad()
def test_each_block_counts_anew(k):
    model = LLAMA.build("cpu")
    report = k.patch(model)
    with report.counting() as plain:
        LLAMA.run(model, "cpu")
    inject_adapter_in_model(lora_config(LLAMA, lora_dropout=0.5), model).train()
    with report.counting() as adapted:
        LLAMA.run(model, "cpu")
    assert not plain.fallbacks
    assert adapted.fallbacks == {"product": 14 * 3}
    assert (plain.kernels["linear_glu"], adapted.kernels["linear_glu"]) == (2, 0)


@torch.no_grad()
def test_a_pipeline_with_a_chosen_backend(k):
    pipe = LTX.pipeline()
    report = k.patch(pipe)
    pipe.transformer.set_attention_backend("_native_math")
    with report.counting() as counts:
        torch.nn.LayerNorm(8)(torch.zeros(8))  # a norm outside any patched module
        LTX.denoise(pipe)
    assert (counts.kernels["attention"], counts.fallbacks["attention"], counts.fallbacks["norm"]) == (0, 8, 0)


def test_generate(k):
    model = LLAMA.build("cpu")
    report = k.patch(model)

    def generate():
        return model.generate(LLAMA.prompt("cpu"), max_new_tokens=3, pad_token_id=0)

    with report.counting() as counts:
        generate()
    assert report.generation[0].fused_steps == 2
    assert counts.kernels["attention"] == 6


@torch.no_grad()
def test_a_compiled_model_is_counted_and_is_compiled_again_after(k):
    runs = []
    torch.compiler.reset()
    model = LLAMA.build("cpu")
    report = k.patch(model)
    usual = counted(lambda: LLAMA.run(model, "cpu"))[1]
    compiled = torch.compile(
        model, fullgraph=True, backend=lambda graph, _: lambda *inputs: (runs.append(1), graph(*inputs))[1]
    )
    with report.counting() as counts:
        LLAMA.run(compiled, "cpu")
    assert (counts.kernels, runs) == (usual, [])
    LLAMA.run(compiled, "cpu")
    assert runs == [1]


def test_an_error_ends_the_counting(k):
    report = k.patch(LLAMA.build("cpu"))
    with contextlib.suppress(KeyboardInterrupt), report.counting():
        k.rmsnorm(torch.ones(8))
        raise KeyboardInterrupt
    assert _get_current_dispatch_mode() is None
    assert report.counts.kernels == {"rmsnorm": 1}
