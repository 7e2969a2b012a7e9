"""`patch` and `unpatch` themselves: the report, refusals and errors."""

import functools

import pytest
import torch
from transformers import GptOssConfig, GptOssModel
from transformers.models.llama import modeling_llama

from tests.models.subjects import Llama, assert_matches, counted, mark_of

LLAMA = Llama()


def overridden(model):
    return [name for name, module in model.named_modules() if mark_of(module)]


def test_the_report_says_what_runs(k, device):
    report = k.patch(LLAMA.build(device))
    assert report.backend == device
    headline, totals, note, _, *rows = str(report).splitlines()
    assert (headline, totals) == (
        "ltx-kernels: LlamaForCausalLM is patched.",
        "12 modules patched, 0 skipped.",
    )
    assert ("CUDA kernels run on" if device == "cuda" else "reference runs, with no speed-up") in note
    assert ["LlamaRMSNorm", "5", "patched"] in [row.split()[:3] for row in rows]


def test_patching_twice_and_another_model(k):
    model, other = LLAMA.build("cpu"), LLAMA.build("cpu")
    assert k.patch(model) == k.patch(model)
    assert not counted(lambda: LLAMA.run(other, "cpu"))[1]
    k.unpatch(model)
    assert not overridden(model)
    k.unpatch(model)


def test_gpt_oss_only_looks_alike(k):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "vocab_size": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "num_local_experts": 4,
        "eos_token_id": None,
    }
    model = GptOssModel(GptOssConfig(**sizes))
    with pytest.warns(UserWarning, match="nothing to patch in GptOssModel"):
        report = k.patch(model)
    assert {entry.kind for entry in report.skipped} == {"GptOssRMSNorm"}
    with pytest.raises(ValueError, match=r"^target: nothing to patch"):
        k.patch(model, strict=True)
    assert not overridden(model)


def test_a_subclass_with_its_own_forward_is_left_alone(k):
    class BiasedRMSNorm(modeling_llama.LlamaRMSNorm):
        def forward(self, hidden_states):
            return super().forward(hidden_states) + 1

    stock, ours = LLAMA.build("cpu"), LLAMA.build("cpu")
    for model in (stock, ours):
        model.model.layers[0].post_attention_layernorm = BiasedRMSNorm(64)
    assert [entry.kind for entry in k.patch(ours).skipped] == ["BiasedRMSNorm"]
    assert_matches(LLAMA.run(ours, "cpu"), LLAMA.run(stock, "cpu"))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (
            "def forward(self, x, gain=2): return self.down_proj(self.up_proj(x)) * gain",
            "unknown signature (x, gain)",
        ),
        ("def forward(self, x): return x / self.hidden_size", "it uses hidden_size, unknown to the patch"),
    ],
)
def test_a_later_release_that_changes_a_module_gets_smaller_patches(k, monkeypatch, source, reason):
    release = {"__name__": modeling_llama.__name__}
    exec(source, release)
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", release["forward"])
    model = LLAMA.build("cpu")
    expected = LLAMA.run(model, "cpu")
    with pytest.raises(ValueError, match=r"^target: model.layers.0.mlp cannot be patched"):
        k.patch(model, strict=True)
    assert not overridden(model)
    assert {entry.detail for entry in k.patch(model).skipped} == {reason}
    result, ops = counted(lambda: LLAMA.run(model, "cpu"))
    assert_matches(result, expected)
    assert (ops["swiglu"], ops["linear_glu"], ops["rope_qk"]) == (0, 0, 2)


def test_a_class_that_another_library_changed_is_left_alone(k, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x)
    assert {entry.detail for entry in k.patch(LLAMA.build("cpu")).skipped} == {"its class has been modified"}


@pytest.mark.parametrize("patch_first", [False, True])
def test_an_unfamiliar_wrapper_keeps_running(k, patch_first):
    def wrap(model):
        mlp = model.model.layers[0].mlp
        mlp.forward = functools.partial(lambda inner, x: inner(x) / 2, mlp.forward)
        return model

    expected = LLAMA.run(wrap(LLAMA.build("cpu")), "cpu")
    model = LLAMA.build("cpu")
    if patch_first:
        k.patch(model)
    assert "unfamiliar wrapper" in str(k.patch(wrap(model)))
    assert_matches(LLAMA.run(model, "cpu"), expected)
    k.unpatch(model)
    result, ops = counted(lambda: LLAMA.run(model, "cpu"))
    assert not ops
    assert torch.equal(result, expected)


@pytest.mark.gpu
def test_a_build_without_code_for_the_gpu_is_reported(k, monkeypatch):
    def missing(x):
        raise RuntimeError("this build has no code for this GPU's architecture")

    monkeypatch.setattr(k.patching.plan, "rmsnorm", missing)
    model = LLAMA.build("cuda")
    with pytest.warns(UserWarning, match="no kernel runs on .* no code for this GPU"):
        k.patch(model)
    assert not overridden(model)


def test_wrong_arguments(k):
    with pytest.raises(TypeError, match=r"^target must be"):
        k.patch("HuggingFaceTB/SmolLM2-135M-Instruct")
    with pytest.raises(TypeError, match=r"^fp8 "):
        k.patch(LLAMA.build("cpu"), fp8="e5m2")
    with pytest.raises(TypeError, match=r"^paths "):
        k.patch(LLAMA.build("cpu"), paths={})
