"""The convolutional half of Stable Diffusion's UNet; `basic_block.py` has its transformers."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ..ops import paths
from ..ops.channels import group_norm
from .family import Family
from .forwards import Patch
from .plain import are_alike, bare_patch, is_autocast, is_plain_silu, needs_gradients

PATH = "group_norm"


class GroupNorm(Patch):
    path = PATH
    summary = "spread over the whole GPU"
    signatures = ("input",)
    reads = "num_groups weight bias eps"

    def __call__(self, input: Tensor) -> Tensor:
        return self.normalize(input, None, False) if self.covers(input, None) else self.stock(input)

    def covers(self, x: Tensor, offset: Tensor | None) -> bool:
        norm = self.module
        return (
            paths.takes(PATH, x.device)
            and are_alike(x, offset, norm.weight, norm.bias)
            and not is_autocast(x)
            and not needs_gradients(x, offset, norm.weight, norm.bias)
            and x.dim() == 4
            and x.shape[1] == norm.num_channels
            and (offset is None or offset.shape == x.shape[:2])
        )

    def normalize(self, x: Tensor, offset: Tensor | None, silu: bool) -> Tensor:
        norm = self.module
        return group_norm(x, offset, norm.weight, norm.bias, norm.num_groups, norm.eps, silu)


def _norm_and_activate(norm: nn.Module, activation: nn.Module, x: Tensor, offset: Tensor | None) -> Tensor:
    patch = bare_patch(norm, GroupNorm)
    if patch is not None and is_plain_silu(activation) and patch.covers(x, offset):
        return patch.normalize(x, offset, True)
    return activation(norm(x if offset is None else x + offset[:, :, None, None]))


class Resnet(Patch):
    path = PATH
    summary = "timestep, GroupNorm and SiLU in one op"
    signatures = ("input_tensor temb args kwargs",)
    reads = (
        "norm1 norm2 conv1 conv2 conv_shortcut nonlinearity dropout upsample downsample time_emb_proj "
        "skip_time_act time_embedding_norm output_scale_factor training"
    )

    def __call__(self, input_tensor: Tensor, temb: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        block, x = self.module, input_tensor
        if args or kwargs or not paths.takes(PATH, x.device) or not self._is_usual():
            return self.stock(x, temb, *args, **kwargs)
        activation = block.nonlinearity
        update = block.conv1(_norm_and_activate(block.norm1, activation, x, None))
        offset = block.time_emb_proj(temb if block.skip_time_act else activation(temb))
        update = block.conv2(block.dropout(_norm_and_activate(block.norm2, activation, update, offset)))
        total = (x if block.conv_shortcut is None else block.conv_shortcut(x)) + update
        return total if block.output_scale_factor == 1 else total / block.output_scale_factor

    def _is_usual(self) -> bool:
        block = self.module
        return (
            not block.training
            and block.upsample is None
            and block.downsample is None
            and block.time_emb_proj is not None
            and block.time_embedding_norm == "default"
        )


FAMILY = Family(
    own={"diffusers.models.unets.unet_2d_condition.UNet2DConditionModel": None},
    borrowed={
        "diffusers.models.resnet.ResnetBlock2D": Resnet,
        "torch.nn.modules.normalization.GroupNorm": GroupNorm,
    },
)
