"""One file for each family: what its modules compute, in the order of the stock `forward`."""

from .diffusers import basic_block, flux, ltx2, ltx_vae, ltx_video, unet, wan
from .transformers import falcon, gemma, llama

FAMILIES = tuple(
    each.FAMILY for each in (ltx_video, ltx_vae, ltx2, wan, flux, basic_block, unet, llama, falcon, gemma)
)
