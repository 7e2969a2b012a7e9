"""LTX-Video's autoencoder, as in diffusers. The convolutions stay cuDNN's, and see channels last."""

from ..family import Family
from .blocks import Decoder, DownBlock, DownBlock095, Encoder, MidBlock, UpBlock
from .convolution import CausalConvolution, ChannelNorm
from .layers import Downsampler, Resnet, Upsampler

SOURCE = "diffusers.models.autoencoders.autoencoder_kl_ltx"

FAMILY = Family(
    own={
        f"{SOURCE}.LTXVideoEncoder3d": Encoder,
        f"{SOURCE}.LTXVideoDecoder3d": Decoder,
        f"{SOURCE}.LTXVideoDownBlock3D": DownBlock,
        f"{SOURCE}.LTXVideo095DownBlock3D": DownBlock095,
        f"{SOURCE}.LTXVideoMidBlock3d": MidBlock,
        f"{SOURCE}.LTXVideoUpBlock3d": UpBlock,
        f"{SOURCE}.LTXVideoResnetBlock3d": Resnet,
        f"{SOURCE}.LTXVideoDownsampler3d": Downsampler,
        f"{SOURCE}.LTXVideoUpsampler3d": Upsampler,
        f"{SOURCE}.LTXVideoCausalConv3d": CausalConvolution,
    },
    borrowed={"diffusers.models.normalization.RMSNorm": ChannelNorm},
)
