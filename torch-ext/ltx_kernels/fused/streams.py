"""Joins the text's tokens to the image's, and splits them again, with as few copies as can be."""

from __future__ import annotations

import torch
from torch import Tensor

from ..patching.guards import are_alike
from ..patching.pending import Activation, value


def split(x: Activation, text_tokens: int) -> tuple[Tensor, Tensor]:
    """A batch of one is not copied."""
    both = value(x)
    return both[:, :text_tokens].contiguous(), both[:, text_tokens:].contiguous()


def join(text: Tensor, image: Tensor) -> Tensor:
    """A single-stream block returns the two as parts of one tensor, which needs no copy."""
    if (
        not torch.compiler.is_compiling()
        and not torch.is_grad_enabled()
        and are_alike(text, image)
        and (text.shape[::2], text.stride()) == (image.shape[::2], image.stride())
        and text.untyped_storage() is image.untyped_storage()
        and image.storage_offset() == text.storage_offset() + text.shape[1] * text.stride(1)
    ):
        return text.as_strided((len(text), text.shape[1] + image.shape[1], text.shape[2]), text.stride())
    return torch.cat([text, image], dim=1)
