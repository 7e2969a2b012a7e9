"""The convolutional half of Stable Diffusion's UNet; `basic_block.py` has its transformers."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...fused import call
from ...fused.group_norm import IMAGE_PATH, group_norm, group_norm_activate
from ...patching.patch import RUN_STOCK, Family, Patch, patch
from .layers import TIMESTEPS

GROUP_NORM = Patch(group_norm, "spread over the whole GPU", "num_groups weight bias eps", ("input",))


@patch(
    "timestep + GroupNorm + SiLU",
    "norm1 norm2 conv1 conv2 conv_shortcut nonlinearity dropout upsample downsample time_emb_proj "
    "skip_time_act time_embedding_norm output_scale_factor training",
)
def resnet(self: Any, input_tensor: Tensor, temb: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    x, activation, projection = input_tensor, self.nonlinearity, self.time_emb_proj
    resamples = self.upsample is not None or self.downsample is not None
    if (
        args
        or kwargs
        or self.training
        or resamples
        or projection is None
        or self.time_embedding_norm != "default"
    ):
        return RUN_STOCK
    update = self.conv1(group_norm_activate(self.norm1, activation, x))
    offset = projection(temb if self.skip_time_act else activation(temb))
    update = self.conv2(call(self.dropout, group_norm_activate(self.norm2, activation, update, offset)))
    total = (x if self.conv_shortcut is None else self.conv_shortcut(x)) + update
    return total if self.output_scale_factor == 1 else total / self.output_scale_factor


FAMILY = Family(
    "Stable Diffusion 1.5 and XL",
    own={"diffusers.models.unets.unet_2d_condition.UNet2DConditionModel": None},
    borrowed={
        **TIMESTEPS,
        "diffusers.models.resnet.ResnetBlock2D": resnet,
        "torch.nn.modules.normalization.GroupNorm": GROUP_NORM,
    },
    path=IMAGE_PATH,
)
