"""LTX-Video's autoencoder: the stock result from the channels-last path, whatever users do to it."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from tests.accuracy import assert_model_accurate
from tests.models.autoencoders import (
    PeakMemory,
    Vae,
    channels_last_weights,
    check_a_hook_on_any_module,
    circular_padding,
    convolutions_of,
    group_offload,
    layerwise_casting,
    replaced_convolution,
    sequential_offload,
)
from tests.models.family_subjects import ops_of_a_match
from tests.models.subjects import Ltx, assert_matches, counted, patched_copy
from tests.models.workflows import before_and_after, check_workflow
from tests.ops.channel_ops import EMULATED

OPS = {"pad_frames", "norm_pad_frames", "depth_to_space", "transpose_filters"}


FIRST, LATEST = Vae("ltx-vae-0.9.0"), Vae("ltx-vae-0.9.5")
each_version = pytest.mark.parametrize("subject", [FIRST, LATEST], ids=repr)


@pytest.fixture
def where(k, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with k.dispatch.paths.force("vae"):
        yield device


@each_version
@pytest.mark.parametrize("frames", [1, 2])
@torch.no_grad()
def test_fp32_matches_stock(k, where, subject, frames):
    stock = subject.build(where)
    ours = patched_copy(k, stock)
    results, ops = counted(lambda: subject.run(ours, where, frames=frames))
    assert_matches(results, subject.run(stock, where, frames=frames))
    assert set(ops) == OPS
    assert all(each.is_contiguous() for each in results)


@pytest.mark.parametrize("name", ["", ".resnets.0", ".resnets.0.conv1", ".resnets.0.conv1.conv"])
@torch.no_grad()
def test_a_hook_may_view_what_it_is_given(k, where, name):
    ours, sizes = patched_copy(k, FIRST.build(where)), []
    ours.get_submodule(f"decoder.mid_block{name}").register_forward_hook(
        lambda module, inputs, output: sizes.append((inputs[0].view(-1).shape, output.view(-1).shape))
    )
    FIRST.decode(ours, where)
    assert len(sizes) == 1


@each_version
@torch.no_grad()
def test_bf16_is_as_accurate_as_stock(k, where, subject):
    stock = subject.build(where, torch.bfloat16)
    models = patched_copy(k, stock), stock, copy.deepcopy(stock).float()
    for each in zip(*(subject.run(model, where, height=3, width=4) for model in models), strict=True):
        assert_model_accurate(*each)


@each_version
def test_the_kernels_take_what_the_patches_give_them(k, subject):
    with EMULATED.running(k):
        assert set(ops_of_a_match(k, subject, width=1)) == OPS


@torch.no_grad()
def test_one_pass_stands_before_each_convolution(k):
    vae = LATEST.build("cpu")
    report = k.patch(vae, strict=True)
    with report.counting() as counts:
        LATEST.decode(vae, "cpu")
    convolutions = sum(isinstance(each, torch.nn.Conv3d) for each in vae.decoder.modules())
    assert counts.kernels["pad_frames"] + counts.kernels["norm_pad_frames"] == convolutions + 1
    assert not report.skipped
    assert not counts.fallbacks["norm"]


@pytest.mark.parametrize("name", [FIRST.name, LATEST.name])
@torch.no_grad()
def test_decoding_holds_four_of_its_largest_tensors(k, name):
    channels = (48, 96, 96, 96) if name == FIRST.name else (96, 192, 384)
    layers = (3,) + (1,) * len(channels)
    subject = Vae(name, decoder_block_out_channels=channels, decoder_layers_per_block=layers)
    vae = patched_copy(k, subject.build("cpu"))
    for each in convolutions_of(vae):  # at this size, copies of the weights would be the larger part
        each.to(memory_format=torch.channels_last_3d)
    with PeakMemory() as memory:
        video = subject.decode(vae, "cpu", frames=4, height=2)
    assert 3 < memory.peak / video.nbytes < 4.3


@each_version
def test_tiles(k, subject):
    def tile(vae):
        vae.enable_tiling(64, 64, 16, 32, 32, 8)
        vae.use_framewise_decoding = subject is FIRST

    assert set(ops_of_a_match(k, subject, tile, frames=4, width=3)) == OPS


@pytest.mark.parametrize(
    "subject",
    [
        Vae(LATEST.name, decoder_inject_noise=(True, True, True, False)),
        Vae(LATEST.name, downsample_type=("conv",) * 4, block_out_channels=(8,) * 5),
        Vae(FIRST.name, decoder_causal=True, encoder_causal=False),
        Vae(FIRST.name, patch_size=2),
        Vae(FIRST.name, block_out_channels=(12, 8, 20, 16), decoder_block_out_channels=(12, 8, 20, 16)),
    ],
    ids=["noise", "strided", "causality", "patches", "odd channels"],
)
def test_configs(k, subject):
    def scale_the_noise(vae):
        for name, parameter in vae.named_parameters():
            if "per_channel_scale" in name:
                parameter.normal_()

    with EMULATED.running(k):
        assert ops_of_a_match(k, subject, scale_the_noise, width=1)["norm_pad_frames"]


@each_version
@torch.no_grad()
def test_a_hook_on_any_module(k, subject):
    check_a_hook_on_any_module(k, subject)


def lora(vae):
    torch.manual_seed(2)
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["conv1.conv"], init_lora_weights=False), vae)


def other_activation(vae):
    vae.decoder.conv_act = vae.decoder.mid_block.resnets[0].nonlinearity = torch.nn.Mish()


@before_and_after
@pytest.mark.parametrize(
    "change",
    [
        lora,
        sequential_offload,
        group_offload,
        layerwise_casting,
        channels_last_weights,
        circular_padding,
        replaced_convolution,
        other_activation,
    ],
)
def test_workflows(k, change, patch_first):
    check_workflow(
        k, lambda: LATEST.build("cpu"), change, lambda vae: LATEST.run(vae, "cpu", width=1), patch_first
    )


def test_training_and_autocast_run_the_stock_code(k):
    stock = LATEST.build("cpu")
    ours = patched_copy(k, stock)
    for vae in (stock, ours):
        vae.enable_gradient_checkpointing()
        sum(each.sin().mean() for each in LATEST.run(vae, "cpu", width=1)).backward()
    for actual, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        assert torch.equal(actual.grad, expected.grad)
    with torch.no_grad(), torch.autocast("cpu"):
        assert torch.equal(LATEST.decode(ours, "cpu"), LATEST.decode(stock, "cpu"))


@torch.no_grad()
def test_compiles_whole(k):
    stock = LATEST.build("cpu")
    ours = patched_copy(k, stock)
    ours.decoder.compile(fullgraph=True, backend="aot_eager")
    assert_matches(LATEST.decode(ours, "cpu"), LATEST.decode(stock, "cpu"))


@torch.no_grad()
def test_a_pipeline_decodes_on_it(k):
    stock = Ltx().pipeline()
    ours = copy.deepcopy(stock)
    k.patch(ours, strict=True)
    result, ops = counted(lambda: FIRST.decode(ours.vae, "cpu"))
    assert_matches(result, FIRST.decode(stock.vae, "cpu"))
    assert set(ops) == OPS


@torch.no_grad()
def test_a_gpu_without_the_path_runs_the_stock_code(k, monkeypatch):
    """The model may have been patched on the CPU and moved since."""
    stock = LATEST.build("cpu")
    ours = patched_copy(k, stock)
    monkeypatch.setattr(k.dispatch.paths, "takes", lambda path, device: False)
    results, ops = counted(lambda: LATEST.run(ours, "cpu"))
    assert not ops
    torch.testing.assert_close(results, LATEST.run(stock, "cpu"), rtol=0, atol=0)
