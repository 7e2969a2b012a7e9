"""LTX-Video's autoencoder: the stock result from the channels-last path, whatever users do to it."""

import copy
import re
import weakref

import pytest
import torch
from accelerate import cpu_offload
from diffusers.hooks import apply_group_offloading
from peft import LoraConfig, inject_adapter_in_model
from torch.utils._python_dispatch import TorchDispatchMode

from tests.accuracy import as_tuple, assert_model_accurate
from tests.models.family_subjects import Subject, noise_for, ops_of_a_match
from tests.models.subjects import Ltx, assert_matches, counted, patched_copy
from tests.models.workflows import before_and_after, check_workflow
from tests.ops.channel_ops import EMULATED

OPS = {"pad_frames", "norm_pad_frames", "depth_to_space", "transpose_filters"}


class Vae(Subject):
    def decode(self, model, device, frames=2, height=1, width=2):
        latents = noise_for(model, device)(2, 8, frames, height, width)
        timestep = torch.tensor([0.0625, 0.125], device=device, dtype=latents.dtype)
        return model.decode(latents, timestep if model.config.timestep_conditioning else None).sample

    def encode(self, model, device, frames=2, height=1, width=2):
        video = noise_for(model, device)(2, 3, 8 * frames - 7, 32 * height, 32 * width)
        return model.encode(video).latent_dist.parameters

    def run(self, model, device, **sizes):
        return [self.encode(model, device, **sizes), self.decode(model, device, **sizes)]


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


class PeakMemory(TorchDispatchMode):
    """Of the tensors that ops return."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.alive.update(each.untyped_storage() for each in as_tuple(result))
            self.peak = max(self.peak, sum(each.nbytes() for each in self.alive))
        return result


@pytest.mark.parametrize("name", [FIRST.name, LATEST.name])
@torch.no_grad()
def test_decoding_holds_four_of_its_largest_tensors(k, name):
    channels = (48, 96, 96, 96) if name == FIRST.name else (96, 192, 384)
    layers = (3,) + (1,) * len(channels)
    subject = Vae(name, decoder_block_out_channels=channels, decoder_layers_per_block=layers)
    vae = patched_copy(k, subject.build("cpu"))
    for each in _convolutions(vae):  # at this size, copies of the weights would be the larger part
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
    stock = subject.build("cpu")
    ours = patched_copy(k, stock)
    names = [
        name for name, each in stock.named_modules() if name and not isinstance(each, torch.nn.ModuleList)
    ]
    kinds = {
        re.sub(r"^.*(resnets|time_embedder)(\.\d)?|\d+(?=\.|$)(?<=\.\d)", r"\1", each): each for each in names
    }
    assert len(kinds) > 20
    for name in kinds.values():
        run = subject.encode if name.startswith("encoder") else subject.decode
        hooks = [
            model.get_submodule(name).register_forward_hook(lambda module, inputs, output: output * 0.5 + 0.1)
            for model in (ours, stock)
        ]
        assert_matches(run(ours, "cpu", width=1), run(stock, "cpu", width=1))
        for hook in hooks:
            hook.remove()


def _convolutions(vae):
    return [each for each in vae.modules() if isinstance(each, torch.nn.Conv3d)]


def lora(vae):
    torch.manual_seed(2)
    inject_adapter_in_model(LoraConfig(r=2, target_modules=["conv1.conv"], init_lora_weights=False), vae)


def sequential_offload(vae):
    cpu_offload(vae, torch.device("cpu"))


def group_offload(vae):
    apply_group_offloading(vae, torch.device("cpu"), offload_type="leaf_level")


def layerwise_casting(vae):
    vae.enable_layerwise_casting(torch.bfloat16, torch.float32)


def channels_last_weights(vae):
    for each in _convolutions(vae):
        each.to(memory_format=torch.channels_last_3d)


def circular_padding(vae):
    for each in _convolutions(vae):
        each.padding_mode = "circular"


def replaced_convolution(vae):
    for each in _convolutions(vae):
        each._conv_forward = lambda *arguments, stock=each._conv_forward: stock(*arguments) * 0.5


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
