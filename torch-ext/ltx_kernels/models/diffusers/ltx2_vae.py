"""LTX-2's autoencoder: LTX-Video's, but each call says whether it is causal, and the norms differ."""

from __future__ import annotations

from typing import Any

from ...fused.conv_block import CausalConvSpec, causal_conv
from ...fused.video import VIDEO_PATH, ChannelNormSpec, Video, folded, on_video
from ...patching.patch import RUN_STOCK, Family, Patch, patch
from . import ltx_vae

SOURCE = "diffusers.models.autoencoders.autoencoder_kl_ltx2"


@patch(ltx_vae.convolution.summary, "kernel_size conv", spec=CausalConvSpec(ltx_vae.padding))
@on_video
def convolution(self: Any, hidden_states: Video, causal: Any = True) -> Video | None:
    return causal_conv(self, hidden_states, ltx_vae.padding(self, causal))


def _read_norm(self: Any, channels: int) -> tuple[None, float] | None:
    return (None, self.eps) if self.channel_dim == 1 else None


def _with_causal(shared: Patch, has_default: bool = False) -> Patch:
    """The encoder and the decoder have a default in their config, which a call can only switch on."""
    (signature,) = shared.signatures
    count = len(signature.split())

    def forward(self: Any, /, *args: Any, causal: Any = not has_default, **kwargs: Any) -> Any:
        if len(args) > count:
            return RUN_STOCK
        causal = (causal or self.is_causal) if has_default else causal
        return shared.forward(self, *args, causal=causal, **kwargs)

    reads = f"{shared.reads} is_causal" if has_default else shared.reads
    return Patch(forward, shared.summary, reads, (f"{signature} causal",), spec=ltx_vae.CHANNELS_FIRST)


FAMILY = Family(
    "LTX-2",
    own={
        f"{SOURCE}.LTX2VideoEncoder3d": _with_causal(ltx_vae.encoder, has_default=True),
        f"{SOURCE}.LTX2VideoDecoder3d": _with_causal(ltx_vae.decoder, has_default=True),
        f"{SOURCE}.LTX2VideoDownBlock3D": _with_causal(ltx_vae.down_block_095),
        f"{SOURCE}.LTX2VideoMidBlock3d": _with_causal(ltx_vae.mid_block),
        f"{SOURCE}.LTX2VideoUpBlock3d": _with_causal(ltx_vae.up_block),
        f"{SOURCE}.LTX2VideoResnetBlock3d": _with_causal(ltx_vae.resnet),
        f"{SOURCE}.LTX2VideoDownsampler3d": _with_causal(ltx_vae.downsampler),
        f"{SOURCE}.LTX2VideoUpsampler3d": _with_causal(ltx_vae.upsampler),
        f"{SOURCE}.LTX2VideoCausalConv3d": convolution,
    },
    borrowed={
        f"{SOURCE}.PerChannelRMSNorm": Patch(
            folded,
            "in its block's pass",
            "channel_dim eps",
            ("x channel_dim",),
            spec=ChannelNormSpec(_read_norm),
        )
    },
    path=VIDEO_PATH,
)
