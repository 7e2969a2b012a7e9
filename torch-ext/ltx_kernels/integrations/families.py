"""The model families that `patch` knows."""

from . import llama, ltx_video

FAMILIES = (ltx_video.FAMILY, llama.FAMILY)
SUPPORTED = "LTX-Video, Llama, Mistral, Qwen2 and Qwen3"
