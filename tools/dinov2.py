"""Real attention inputs of a vision transformer, the nearest thing at hand to a diffusion transformer's."""

from __future__ import annotations

from typing import Any
from unittest import mock

import numpy
import torch
from matplotlib import cbook
from PIL import Image
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel

CHECKPOINT = "facebook/dinov2-small"
SIDE = 672  # 48 x 48 patches and the class token are 2,305 tokens
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


@torch.no_grad()
def attention_inputs() -> list[tuple[Tensor, ...]]:
    """Each layer's q, k and v as bf16 `[1, S, H, D]`, for matplotlib's sample portrait of Grace Hopper."""
    image = Image.open(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))).resize((SIDE, SIDE))
    pixels = torch.from_numpy((numpy.asarray(image) / 255 - MEAN) / DEVIATION).float().permute(2, 0, 1)
    model: Any = AutoModel.from_pretrained(CHECKPOINT, dtype=torch.float32, attn_implementation="sdpa")
    sdpa = functional.scaled_dot_product_attention
    with mock.patch.object(functional, sdpa.__name__, wraps=sdpa) as calls:
        model(pixels[None])
    return [tuple(each.transpose(1, 2).bfloat16() for each in call.args[:3]) for call in calls.call_args_list]
