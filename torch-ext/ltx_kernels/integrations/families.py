"""The model families that `patch` knows."""

from . import basic_block, falcon, flux, gemma, llama, ltx2, ltx_vae, ltx_video, unet

FAMILIES = tuple(
    each.FAMILY for each in (ltx_video, ltx_vae, ltx2, flux, basic_block, unet, llama, falcon, gemma)
)
SUPPORTED = (
    "LTX-Video, LTX-2, FLUX.1, DiT, Stable Diffusion 1.5 and XL, "
    "Llama, Mistral, Qwen2, Qwen3, Falcon and Gemma"
)
