"""The encoder, the decoder and their blocks, which hand one `Video` from layer to layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..forwards import Patch
from .convolution import activate_and_convolve, modulations
from .video import PATH, Stage, Video, takes_video

CHECKPOINTING = "gradient_checkpointing _gradient_checkpointing_func"  # idle without gradients


def _embed(module: Any, timestep: Any, video: Video) -> Any:
    if module.time_embedder is None:
        return timestep
    batch = video.x.shape[0]
    embedding = module.time_embedder(
        timestep=timestep.flatten(),
        resolution=None,
        aspect_ratio=None,
        batch_size=batch,
        hidden_dtype=video.x.dtype,
    )
    return embedding.view(batch, -1, 1, 1, 1)


class _Block(Stage):
    signatures = ("hidden_states temb generator",)

    def __call__(self, hidden_states: Tensor, temb: Any = None, generator: Any = None) -> Tensor:
        return self.run(hidden_states, temb, generator)

    def resnets(self, video: Video, temb: Any, generator: Any) -> None:
        for resnet in self.module.resnets:
            video.through(resnet, temb, generator)


class DownBlock095(_Block):
    reads = f"resnets downsamplers {CHECKPOINTING}"

    def advance(self, video: Video, temb: Any = None, generator: Any = None) -> None:
        self.resnets(video, temb, generator)
        for downsampler in self.module.downsamplers or ():
            video.through(downsampler)


class DownBlock(DownBlock095):
    reads = f"conv_out {DownBlock095.reads}"

    def advance(self, video: Video, temb: Any = None, generator: Any = None) -> None:
        super().advance(video, temb, generator)
        if self.module.conv_out is not None:
            video.through(self.module.conv_out, temb, generator)


class MidBlock(_Block):
    reads = f"time_embedder resnets {CHECKPOINTING}"

    def advance(self, video: Video, temb: Any = None, generator: Any = None) -> None:
        self.resnets(video, _embed(self.module, temb, video), generator)


class UpBlock(_Block):
    reads = f"conv_in upsamplers {MidBlock.reads}"

    def advance(self, video: Video, temb: Any = None, generator: Any = None) -> None:
        block = self.module
        if block.conv_in is not None:
            video.through(block.conv_in, temb, generator)
        temb = _embed(block, temb, video)
        for upsampler in block.upsamplers or ():
            video.through(upsampler)
        self.resnets(video, temb, generator)


class Encoder(Patch):
    path = PATH
    summary = Stage.summary
    signatures = ("hidden_states",)
    reads = (
        f"patch_size patch_size_t conv_in down_blocks mid_block norm_out conv_act conv_out {CHECKPOINTING}"
    )

    def __call__(self, hidden_states: Tensor) -> Tensor:
        if not takes_video(hidden_states):
            return self.stock(hidden_states)
        model = self.module
        side = (-1, model.patch_size)
        patches = hidden_states.unflatten(4, side).unflatten(3, side).unflatten(2, (-1, model.patch_size_t))
        video = Video(patches.permute(0, 2, 4, 6, 1, 3, 7, 5).flatten(4))
        for stage in (model.conv_in, *model.down_blocks, model.mid_block):
            video.through(stage)
        activate_and_convolve(video, model.norm_out, (), model.conv_act, model.conv_out)
        # The means, then one log-variance that stands for all.
        latents = video.channels_first().contiguous()
        return torch.cat([latents, latents[:, -1:].repeat(1, latents.shape[1] - 2, 1, 1, 1)], dim=1)


class Decoder(Patch):
    path = PATH
    summary = Stage.summary
    signatures = ("hidden_states temb",)
    reads = (
        "patch_size patch_size_t conv_in mid_block up_blocks norm_out conv_act conv_out time_embedder "
        f"timestep_scale_multiplier scale_shift_table {CHECKPOINTING}"
    )

    def __call__(self, hidden_states: Tensor, temb: Any = None) -> Tensor:
        if not takes_video(hidden_states):
            return self.stock(hidden_states, temb)
        model, video = self.module, Video(hidden_states.movedim(1, -1))
        video.through(model.conv_in)
        if model.timestep_scale_multiplier is not None:
            temb = temb * model.timestep_scale_multiplier
        for block in (model.mid_block, *model.up_blocks):
            video.through(block, temb)
        is_timed = model.time_embedder is not None
        vectors = modulations(_embed(model, temb, video), model.scale_shift_table) if is_timed else ()
        activate_and_convolve(video, model.norm_out, vectors, model.conv_act, model.conv_out)
        patches = video.total().unflatten(4, (-1, model.patch_size_t, model.patch_size, model.patch_size))
        return patches.permute(0, 4, 1, 5, 2, 7, 3, 6).contiguous().flatten(6).flatten(4, 5).flatten(2, 3)
