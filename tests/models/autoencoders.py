"""Tiny video autoencoders, and what their tests do to them."""

import re
import weakref

import torch
from accelerate import cpu_offload
from diffusers.hooks import apply_group_offloading
from torch.utils._python_dispatch import TorchDispatchMode

from tests.accuracy import as_tuple
from tests.models.family_subjects import Subject, noise_for
from tests.models.subjects import assert_matches, patched_copy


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


class Ltx2Vae(Vae):
    """A frame of one row or one column cannot be reflected, so sizes count from two."""

    def decode(self, model, device, frames=2, height=1, width=2, **options):
        latents = noise_for(model, device)(2, 8, frames, 1 + height, 1 + width)
        timestep = torch.tensor([0.0625, 0.125], device=device, dtype=latents.dtype)
        return model.decode(
            latents, timestep if model.config.timestep_conditioning else None, **options
        ).sample

    def encode(self, model, device, frames=2, height=1, width=2, **options):
        video = noise_for(model, device)(1, 3, 8 * frames - 7, 32 + 32 * height, 32 + 32 * width)
        return model.encode(video, **options).latent_dist.parameters


class WanVae(Vae):
    """Three chunks show each state of the cache."""

    def decode(self, model, device, frames=3, height=1, width=2):
        return model.decode(noise_for(model, device)(2, model.config.z_dim, frames, height, width)).sample

    def encode(self, model, device, frames=3, height=1, width=2):
        scale = model.spatial_compression_ratio
        video = noise_for(model, device)(2, 3, 4 * frames - 3, scale * height, scale * width)
        return model.encode(video).latent_dist.parameters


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


def check_a_hook_on_any_module(k, subject):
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
        run = subject.encode if name.startswith(("encoder", "quant_conv")) else subject.decode
        hooks = [
            model.get_submodule(name).register_forward_hook(lambda module, inputs, output: output * 0.5 + 0.1)
            for model in (ours, stock)
        ]
        assert_matches(run(ours, "cpu", width=1), run(stock, "cpu", width=1))
        for hook in hooks:
            hook.remove()


def convolutions_of(vae):
    return [each for each in vae.modules() if isinstance(each, torch.nn.Conv3d)]


def sequential_offload(vae):
    cpu_offload(vae, torch.device("cpu"))


def group_offload(vae):
    apply_group_offloading(vae, torch.device("cpu"), offload_type="leaf_level")


def layerwise_casting(vae):
    vae.enable_layerwise_casting(torch.bfloat16, torch.float32)


def channels_last_weights(vae):
    for each in convolutions_of(vae):
        each.to(memory_format=torch.channels_last_3d)


def circular_padding(vae):
    for each in convolutions_of(vae):
        each.padding_mode = "circular"


def replaced_convolution(vae):
    for each in convolutions_of(vae):
        each._conv_forward = lambda *arguments, stock=each._conv_forward: stock(*arguments) * 0.5
