"""torchao's and bitsandbytes' layers. The `quantizers` dependency group has both."""

from unittest import mock

import pytest
import torch

from tests.models.subjects import Llama, counted
from tests.models.workflows import add_lora, before_and_after, check_change, each_subject
from tests.runtime.generating import Twins, generate, prompt_of

GEMMS = ("linear", "linear_qkv", "linear_kv", "linear_glu")


@pytest.fixture(scope="module")
def torchao():
    return pytest.importorskip("torchao.quantization")


@pytest.fixture(scope="module")
def bitsandbytes():
    with mock.patch(
        "kernels.get_kernel", side_effect=ImportError
    ):  # its import would ask the Hub for a kernel
        return pytest.importorskip("bitsandbytes")


def layers(subject, model):
    return {name: module for name, module in model.named_modules() if name.endswith(subject.lora_targets)}


@each_subject
@before_and_after
@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
def test_torchao(k, torchao, subject, device, config, patch_first):
    def quantize(subject, model, device):
        torchao.quantize_(model, getattr(torchao, config)(set_inductor_config=False))

    ops = check_change(k, subject, device, quantize, patch_first)
    assert ops["dequantize"] >= 14


@pytest.mark.parametrize("config", ["Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
@pytest.mark.parametrize(("batch", "family"), [(2, "llama"), (20, "phi3"), (70, "llama")])
def test_generate_reads_the_weights_where_they_lie(k, graph_device, config, batch, family):
    twins, prompt = Twins(k, graph_device, family=family), prompt_of(graph_device, batch)
    twins.check(prompt)
    twins.quantize(config, lambda name: True)
    twins.check(prompt)
    twins.assert_fast()
    prefill = counted(lambda: generate(twins.ours, prompt, max_new_tokens=1))[1]
    with mock.patch.object(k.runtime.graphs, "can_replay", lambda device: False):
        steps = counted(lambda: generate(twins.ours, prompt, max_new_tokens=2))[1] - prefill
    assert steps["dequantize"] == (15 if batch > 64 else 0)


def test_generate_with_a_lora_over_some_stored_weights(k, graph_device):
    twins = Twins(k, graph_device)
    for model in twins.models:
        add_lora(Llama(), model, graph_device)
    twins.exact.load_state_dict(twins.stock.state_dict())
    twins.quantize("Int8WeightOnlyConfig", lambda name: "k_proj" in name or "mlp" in name)
    twins.check()
    twins.assert_fast()


@each_subject
@pytest.mark.parametrize("kind", ["one scale", "activations"])
def test_other_tensors_of_torchao_are_called(k, torchao, subject, kind):
    options = {"set_inductor_config": False, "version": 2}
    config = torchao.Int8DynamicActivationInt8WeightConfig(**options)
    if kind == "one scale":
        config = torchao.Int8WeightOnlyConfig(granularity=torchao.PerTensor(), **options)
    model = subject.build("cpu", torch.bfloat16)
    torchao.quantize_(model, config)
    with pytest.warns(UserWarning, match="FP8 is skipped"):
        k.patch(model, fp8=True)
    assert not any(counted(lambda: subject.run(model, "cpu"))[1][name] for name in (*GEMMS, "dequantize"))


@each_subject
@before_and_after
@pytest.mark.parametrize("bits", [4, 8])
def test_bitsandbytes(k, bitsandbytes, subject, device, bits, patch_first):
    def quantize(subject, model, device):
        for name, layer in layers(subject, model).items():
            sizes = (layer.in_features, layer.out_features, layer.bias is not None)
            if bits == 4:
                quantized = bitsandbytes.nn.Linear4bit(*sizes, quant_type="nf4")
            else:
                quantized = bitsandbytes.nn.Linear8bitLt(*sizes, has_fp16_weights=False)
            quantized.load_state_dict(layer.state_dict())
            model.set_submodule(name, quantized.to(device))

    def compare(ours, stock):
        """A last bit of difference in an activation can round it to another integer."""
        assert (ours - stock).norm() < 0.25 * (stock - unquantized).norm()

    unquantized = subject.run(subject.build(device), device)
    ops = check_change(k, subject, device, quantize, patch_first, compare=compare)
    assert not any(ops[name] for name in GEMMS)
