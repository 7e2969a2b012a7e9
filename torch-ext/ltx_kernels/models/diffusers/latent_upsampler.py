"""The latent upsamplers of LTX-Video and LTX-2."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...fused.group_norm import IMAGE_PATH, conv_group_norm
from ...patching.patch import Family, patch
from .unet import GROUP_NORM

SOURCE = "diffusers.models.latent_upscaler.latent_upscaler"


@patch("bias + GroupNorm + SiLU", "conv1 norm1 conv2 norm2 activation")
def resnet(self: Any, hidden_states: Tensor) -> Tensor:
    update = conv_group_norm(self.conv1, self.norm1, hidden_states, self.activation)
    update = conv_group_norm(self.conv2, self.norm2, update)
    return self.activation(update + hidden_states)


def _family(name: str, source: str, model: str) -> Family:
    borrowed = {f"{source}.ResBlock": resnet, "torch.nn.modules.normalization.GroupNorm": GROUP_NORM}
    return Family(name, own={f"{source}.{model}": None}, borrowed=borrowed, path=IMAGE_PATH)


FAMILIES = (
    _family("LTX-Video", f"{SOURCE}_ltx", "LTXLatentUpsamplerModel"),
    _family("LTX-2", f"{SOURCE}_ltx2", "LTX2LatentUpsamplerModel"),
)
