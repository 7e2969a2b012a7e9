"""The autoencoders of LTX-2, Wan and Qwen-Image: the stock result, whatever users do to them."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from tests.accuracy import assert_model_accurate
from tests.models.autoencoders import (
    Ltx2Vae,
    PeakMemory,
    WanVae,
    channels_last_weights,
    check_a_hook_on_any_module,
    convolutions_of,
    group_offload,
    layerwise_casting,
    replaced_convolution,
    sequential_offload,
)
from tests.models.family_subjects import noise_for, ops_of_a_match
from tests.models.subjects import assert_matches, counted, patched_copy
from tests.models.workflows import before_and_after, check_workflow
from tests.ops.channel_ops import EMULATED

LTX2 = Ltx2Vae("ltx2-vae")
WAN_21, WAN_22, QWEN_IMAGE = WanVae("wan-vae-2.1"), WanVae("wan-vae-2.2"), WanVae("qwen-image-vae")
each_vae = pytest.mark.parametrize("subject", [LTX2, WAN_21, WAN_22, QWEN_IMAGE], ids=repr)
each_design = pytest.mark.parametrize("subject", [LTX2, WAN_22], ids=repr)


def own_ops(subject):
    return (
        {"reflect_pad", "depth_to_space"}
        if isinstance(subject, Ltx2Vae)
        else {"prepend_frames", "double_pixels"}
    )


@pytest.fixture
def where(k, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with k.dispatch.paths.force("vae"):
        yield device


@each_vae
@pytest.mark.parametrize("frames", [1, 3])
@torch.no_grad()
def test_fp32_matches_stock(k, where, subject, frames):
    stock = subject.build(where)
    ours = copy.deepcopy(stock)
    assert not k.patch(ours, strict=True).skipped
    results, ops = counted(lambda: subject.run(ours, where, frames=frames))
    assert_matches(results, subject.run(stock, where, frames=frames))
    assert own_ops(subject) <= set(ops)
    assert all(each.is_contiguous() for each in results)


@pytest.mark.parametrize("name", ["conv2d", "conv3d"])
@torch.no_grad()
def test_a_replaced_convolution_gets_only_its_own_layers(k, name, monkeypatch):
    stock, convolve = WAN_22.build("cpu"), getattr(torch.nn.functional, name)
    ours = patched_copy(k, stock)
    monkeypatch.setattr(torch.nn.functional, name, lambda *arguments: convolve(*arguments) * 0.5)
    assert_matches(WAN_22.run(ours, "cpu"), WAN_22.run(stock, "cpu"))


@each_vae
@torch.no_grad()
def test_bf16_is_as_accurate_as_stock(k, where, subject):
    stock = subject.build(where, torch.bfloat16)
    models = patched_copy(k, stock), stock, copy.deepcopy(stock).float()
    for each in zip(*(subject.run(model, where, height=3, width=4) for model in models), strict=True):
        assert_model_accurate(*each)


@each_vae
@torch.no_grad()
def test_the_kernels_are_as_close_to_fp64_as_stock(k, subject):
    stock = subject.build("cpu")
    with EMULATED.running(k):
        ours = patched_copy(k, stock)
        results, ops = counted(lambda: subject.run(ours, "cpu", width=1))
    usual = subject.run(stock, "cpu", width=1)
    for got, plain, exact in zip(results, usual, subject.run(stock.double(), "cpu", width=1), strict=True):
        assert (got - exact).norm() <= 2 * (plain - exact).norm()
    assert own_ops(subject) <= set(ops)


@pytest.mark.parametrize("subject", [LTX2, WAN_21], ids=repr)
@torch.no_grad()
def test_one_pass_stands_before_each_convolution(k, subject):
    vae = patched_copy(k, subject.build("cpu"))
    _, ops = counted(lambda: subject.decode(vae, "cpu", frames=3))
    padding = sum(each.kernel_size[0] == 3 for each in convolutions_of(vae.decoder))
    if subject is LTX2:
        assert (ops["reflect_pad"], ops["norm_pad_frames"], ops["pad_frames"]) == (padding, 0, 1)
    else:  # the first chunk passes two convolutions by
        assert (ops["prepend_frames"], ops["norm_pad_frames"]) == (3 * padding - 2, 0)


@each_vae
@pytest.mark.parametrize("part", ["encode", "decode"])
@torch.no_grad()
def test_it_takes_no_more_memory_than_stock(k, subject, part):
    stock, peaks = subject.build("cpu"), []
    for vae in (patched_copy(k, stock), stock):
        with PeakMemory() as memory:
            getattr(subject, part)(vae, "cpu", height=3, width=4)
        peaks.append(memory.peak)
    assert peaks[0] <= peaks[1]


@each_vae
def test_tiles_and_slices(k, subject):
    def split(vae):
        vae.enable_slicing()
        side = 2 * vae.spatial_compression_ratio
        if subject is LTX2:
            vae.enable_tiling(2 * side, 2 * side, 16, side, side, 8)
            vae.use_framewise_decoding = True
        else:
            vae.enable_tiling(side, side, side // 2, side // 2)

    sizes = {"frames": 4, "width": 5} if subject is LTX2 else {"frames": 2, "width": 3}
    assert own_ops(subject) <= set(ops_of_a_match(k, subject, split, **sizes))


@pytest.mark.parametrize(
    "subject",
    [
        Ltx2Vae(LTX2.name, timestep_conditioning=True, decoder_inject_noise=True, decoder_causal=True),
        Ltx2Vae(LTX2.name, encoder_spatial_padding_mode="reflect", decoder_spatial_padding_mode="zeros"),
        Ltx2Vae(LTX2.name, upsample_type=("spatiotemporal", "temporal", "spatial"), encoder_causal=False),
        Ltx2Vae(LTX2.name, upsample_residual=False, upsample_factor=(1, 1, 1)),
        Ltx2Vae(LTX2.name, downsample_type=("conv",) * 4, block_out_channels=(8,) * 4),
        WanVae(WAN_21.name, base_dim=4, z_dim=4),
        WanVae(WAN_22.name, dim_mult=[1, 1, 2, 2], temperal_downsample=[True, False, True]),
    ],
    ids=["conditioned", "padding", "strides", "shortcuts", "strided", "odd channels", "other groups"],
)
def test_configs(k, subject):
    def scale_the_noise(vae):
        for name, parameter in vae.named_parameters():
            if "per_channel_scale" in name:
                parameter.normal_()

    with EMULATED.running(k):
        assert ops_of_a_match(k, subject, scale_the_noise, frames=2, width=1).total() > 20


@pytest.mark.parametrize("causal", [False, True])
@torch.no_grad()
def test_a_call_may_ask_ltx2_to_be_causal(k, causal):
    stock = Ltx2Vae(LTX2.name, encoder_causal=False).build("cpu")
    ours, latents = patched_copy(k, stock), noise_for(stock, "cpu")(1, 8, 2, 2, 2)
    assert_matches(*(LTX2.run(vae, "cpu", width=1, causal=causal) for vae in (ours, stock)))
    assert_matches(ours.decoder(latents, None, causal), stock.decoder(latents, None, causal))


@torch.no_grad()
def test_a_single_row_fails_as_in_stock(k):
    with pytest.raises(RuntimeError, match="Padding size should be less"):
        LTX2.decode(patched_copy(k, LTX2.build("cpu")), "cpu", height=0)


@pytest.mark.parametrize("subject", [WAN_21, QWEN_IMAGE], ids=repr)
@torch.no_grad()
def test_stock_and_patched_code_go_on_from_each_others_cache(k, subject):
    stock = subject.build("cpu")
    ours, chunks = patched_copy(k, stock), noise_for(stock, "cpu")(1, 8, 6, 2, 2).split([1, 1, 1, 3], dim=2)

    def decode(*models):
        cache = [None] * len(convolutions_of(stock.decoder))
        return [vae.decoder(chunk, cache, [0]) for vae, chunk in zip(models, chunks, strict=True)]

    expected = decode(stock, stock, stock, stock)
    assert_matches(decode(ours, ours, stock, ours), expected)
    assert_matches(decode(stock, stock, ours, stock), expected)


@pytest.mark.parametrize("frames", [1, 3])
@torch.no_grad()
def test_without_a_cache(k, frames):
    stock = WAN_21.build("cpu")
    ours, new = patched_copy(k, stock), noise_for(stock, "cpu")
    latents, video = new(1, 8, frames, 2, 2), new(1, 3, frames, 8, 8)
    assert_matches(*([vae.decoder(latents), vae.encoder(video)] for vae in (ours, stock)))


@torch.no_grad()
def test_channels_padded_with_zeros(k, where, monkeypatch):
    monkeypatch.setattr(k.fused.frame_cache, "PADDED_CHANNELS", {3: 8, 8: 16, 32: 40})
    stock = WAN_21.build(where)
    ours, expected = patched_copy(k, stock), WAN_21.run(stock, where)
    assert_matches(WAN_21.run(ours, where), expected)
    if where == "cpu":
        with EMULATED.running(k):
            assert_matches(WAN_21.run(ours, where), expected)


@each_design
@torch.no_grad()
def test_a_hook_on_any_module(k, subject):
    check_a_hook_on_any_module(k, subject)


@pytest.mark.parametrize("subject", [WAN_22, QWEN_IMAGE], ids=repr)
@torch.no_grad()
def test_hooks_get_the_stock_arguments(k, subject):
    def arguments(vae):
        seen = []

        def note(module, args, kwargs):
            seen.append((type(module), args[0].shape, len(args), sorted(kwargs)))

        for module in vae.modules():
            module.register_forward_pre_hook(note, with_kwargs=True)
        subject.run(vae, "cpu", frames=2)
        return seen

    assert arguments(patched_copy(k, subject.build("cpu"))) == arguments(subject.build("cpu"))


def lora(vae):
    torch.manual_seed(2)
    targets = ["conv1.conv", "resample.1"]  # PEFT cannot adapt Wan's subclass of Conv3d
    inject_adapter_in_model(LoraConfig(r=2, target_modules=targets, init_lora_weights=False), vae)


def block_offload(vae):
    vae.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)


def other_padding(vae):
    for each in vae.modules():
        if type(each) in (torch.nn.Conv2d, torch.nn.Conv3d):
            each.padding_mode = "circular"
        elif getattr(each, "_padding", None) == (1, 1, 1, 1, 2, 0):
            each._padding = (2, 0, 1, 1, 2, 0)


def other_layers(vae):
    for module in vae.modules():
        if hasattr(module, "nonlinearity") and hasattr(module, "norm1"):
            module.nonlinearity = torch.nn.Mish()
        if hasattr(module, "gamma"):
            module.scale *= 1.5
        if hasattr(module, "channel_dim"):
            module.channel_dim = 3
        if isinstance(module, torch.nn.Upsample):
            module.mode = "bilinear"


@each_design
@before_and_after
@pytest.mark.parametrize(
    "change",
    [
        lora,
        sequential_offload,
        group_offload,
        block_offload,
        layerwise_casting,
        channels_last_weights,
        other_padding,
        replaced_convolution,
        other_layers,
    ],
)
def test_workflows(k, subject, change, patch_first):
    def run(vae):
        return subject.run(vae, "cpu", frames=2, width=1)

    check_workflow(k, lambda: subject.build("cpu"), change, run, patch_first)


@pytest.mark.parametrize("cls", [torch.nn.Conv3d, torch.nn.Conv2d, torch.nn.Upsample, torch.nn.ZeroPad2d])
@torch.no_grad()
def test_a_replaced_forward_of_pytorchs_is_called(k, cls, monkeypatch):
    stock = WAN_21.build("cpu")
    ours, forward = patched_copy(k, stock), cls.forward
    monkeypatch.setattr(cls, "forward", lambda module, x: forward(module, x) * 0.5 + 0.1)
    assert_matches(WAN_21.run(ours, "cpu", frames=2), WAN_21.run(stock, "cpu", frames=2))


@each_design
def test_training_and_autocast_run_the_stock_code(k, subject):
    stock = subject.build("cpu")
    ours = patched_copy(k, stock)
    for vae in (stock, ours):
        sum(each.sin().mean() for each in subject.run(vae, "cpu", frames=2, width=1)).backward()
    for actual, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        assert torch.equal(actual.grad, expected.grad)
    with torch.no_grad(), torch.autocast("cpu"):
        assert torch.equal(subject.decode(ours, "cpu"), subject.decode(stock, "cpu"))


@pytest.mark.parametrize(
    "subject",
    [
        Ltx2Vae(LTX2.name, decoder_layers_per_block=(1,) * 4),
        WanVae(WAN_22.name, dim_mult=[1, 1], temperal_downsample=[True]),
    ],
    ids=["ltx2", "wan"],
)
@torch.no_grad()
def test_compiles_whole(k, subject):
    torch.compiler.reset()
    stock = subject.build("cpu")
    ours = patched_copy(k, stock)
    ours.decoder.compile(fullgraph=True, backend="eager")
    assert_matches(subject.decode(ours, "cpu", frames=2), subject.decode(stock, "cpu", frames=2))


@torch.no_grad()
def test_another_length_of_cache_runs_the_stock_code(k, monkeypatch):
    stock = WAN_21.build("cpu")
    ours = patched_copy(k, stock)
    usual = WAN_21.run(stock, "cpu", frames=3)
    monkeypatch.setattr(f"{type(stock).__module__}.CACHE_T", 1)
    expected = WAN_21.run(stock, "cpu", frames=3)
    assert not all(map(torch.equal, expected, usual))
    assert_matches(WAN_21.run(ours, "cpu", frames=3), expected)
