"""One file for each family: what its modules compute, in the order of the stock `forward`."""

from .diffusers import basic_block, flux, flux2, ltx2, ltx_vae, ltx_video, qwen_image, unet, wan
from .transformers import falcon, gemma, llama

_DIFFUSERS = (ltx_video, ltx_vae, ltx2, wan, qwen_image, flux, flux2, basic_block, unet)
FAMILIES = tuple(each.FAMILY for each in (*_DIFFUSERS, llama, falcon, gemma))
