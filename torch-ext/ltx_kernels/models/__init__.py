"""One file for each family: what its modules compute, in the order of the stock `forward`."""

from .diffusers import (
    basic_block,
    flux,
    flux2,
    latent_upsampler,
    ltx2,
    ltx2_decoder,
    ltx2_vae,
    ltx_vae,
    ltx_video,
    qwen_image,
    unet,
    wan,
    wan_vae,
)
from .transformers import decoders, falcon

_DIFFUSERS = (
    ltx_video,
    ltx_vae,
    ltx2,
    ltx2_vae,
    ltx2_decoder,
    wan,
    qwen_image,
    flux,
    flux2,
    basic_block,
    unet,
)
FAMILIES = (
    *(each.FAMILY for each in (*_DIFFUSERS, decoders, falcon)),
    *wan_vae.FAMILIES,
    *latent_upsampler.FAMILIES,
)
