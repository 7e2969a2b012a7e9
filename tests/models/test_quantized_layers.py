"""torchao's and bitsandbytes' layers. The `quantizers` dependency group has both."""

from unittest import mock

import pytest
import torch

from tests.models.workflows import before_and_after, check_change, each_subject
from tests.runtime.generating import Twins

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
        torchao.quantize_(model, getattr(torchao, config)())

    ops = check_change(k, subject, device, quantize, patch_first)
    assert not any(ops[name] for name in GEMMS)


def test_quantising_takes_generate_off_the_fast_path(k, torchao, device):
    twins = Twins(k, device)
    twins.check()
    twins.assert_fast()
    for model in twins.models:
        torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
    twins.check()
    twins.assert_ordinary("q_proj")


@each_subject
def test_fp8_is_not_promised_for_quantised_layers(k, torchao, subject):
    model = subject.build("cpu", torch.bfloat16)
    torchao.quantize_(model, torchao.Int8WeightOnlyConfig())
    with pytest.warns(UserWarning, match="FP8 is skipped"):
        k.patch(model, fp8=True)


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
