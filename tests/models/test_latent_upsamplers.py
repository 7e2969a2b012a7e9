"""The latent upsamplers of LTX-Video and LTX-2."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from tests.accuracy import assert_model_accurate
from tests.models.autoencoders import circular_padding, group_offload, replaced_convolution
from tests.models.family_subjects import Subject, noise_for, ops_of_a_match
from tests.models.subjects import assert_matches, counted, patched_copy
from tests.models.workflows import before_and_after, check_workflow
from tests.ops.channel_ops import EMULATED


class Upsampler(Subject):
    def run(self, model, device):
        return model(noise_for(model, device)(2, 8, 3, 4, 6))


LTX, LTX2 = Upsampler("ltx-upsampler"), Upsampler("ltx2-upsampler", num_blocks_per_stage=4)


@pytest.mark.parametrize("subject", [LTX, LTX2], ids=repr)
@torch.no_grad()
def test_matches_stock(k, device, subject, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    stock = subject.build("cpu", torch.bfloat16).to(device)  # LTX-2's multiplies integers as it is built
    wide = copy.deepcopy(stock).float()
    exact = subject.run(wide, device)
    with k.dispatch.paths.force("group_norm"):
        ours = patched_copy(k, wide)
        result, ops = counted(lambda: subject.run(ours, device))
        assert_model_accurate(subject.run(patched_copy(k, stock), device), subject.run(stock, device), exact)
    assert_matches(result, exact)
    assert ops == {"group_norm": 1 + 4 * stock.config.num_blocks_per_stage}


@pytest.mark.parametrize(
    "subject",
    [
        Upsampler(LTX.name, dims=2),
        Upsampler(LTX.name, temporal_upsample=True),
        Upsampler(LTX2.name, spatial_upsample=False, temporal_upsample=True),
        Upsampler(LTX2.name, rational_spatial_scale=1.5),
    ],
    ids=repr,
)
def test_configs(k, subject):
    with EMULATED.running(k):
        assert ops_of_a_match(k, subject)["group_norm"] == 5


@pytest.mark.parametrize("name", ["conv1", "norm1", "norm2", "activation"])
def test_a_hook_on_any_child(k, name):
    def hook(model):
        model.res_blocks[0].get_submodule(name).register_forward_hook(
            lambda module, inputs, output: output.sin()
        )

    assert ops_of_a_match(k, LTX, hook)["group_norm"] == 5


def lora(model):
    torch.manual_seed(2)
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["conv1"], init_lora_weights=False), model)


@before_and_after
@pytest.mark.parametrize("change", [lora, group_offload, circular_padding, replaced_convolution])
def test_workflows(k, change, patch_first):
    check_workflow(k, lambda: LTX2.build("cpu"), change, lambda model: LTX2.run(model, "cpu"), patch_first)


def test_training_and_autocast_run_the_stock_code(k):
    stock = LTX.build("cpu")
    ours = patched_copy(k, stock)
    for model in (stock, ours):
        LTX.run(model, "cpu").sin().mean().backward()
    for actual, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        assert torch.equal(actual.grad, expected.grad)
    with torch.no_grad(), torch.autocast("cpu"):
        assert torch.equal(LTX.run(ours, "cpu"), LTX.run(stock, "cpu"))
