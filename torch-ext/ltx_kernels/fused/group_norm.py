"""GroupNorm with what stands around it, for models that keep their channels first."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..dispatch import paths
from ..ops import conv as ops
from ..patching.guards import (
    are_alike,
    bare_mark,
    is_autocast,
    is_stock,
    needs_gradients,
    parameter,
    plain_parameters,
)
from ..patching.patch import RUN_STOCK
from ..patching.pending import value

IMAGE_PATH = "group_norm"


def group_norm(module: Any, input: Any, offset: Tensor | None = None, silu: bool = False) -> Tensor | None:
    """The patch of `nn.GroupNorm`."""
    x, weight, bias = value(input), parameter(module, "weight"), parameter(module, "bias")
    if (
        paths.takes(IMAGE_PATH, x.device)
        and are_alike(x, offset, weight, bias)
        and not (is_autocast(x) or needs_gradients(x, offset, weight, bias))
        and x.dim() in (4, 5)
        and x.shape[1] == module.num_channels
        and (offset is None or offset.shape == x.shape[:2])
    ):
        return ops.group_norm(x, offset, weight, bias, module.num_groups, module.eps, silu)
    return RUN_STOCK


def _is_patched(module: nn.Module) -> bool:
    mark = bare_mark(module)
    return mark is not None and mark.forward is group_norm


def group_norm_activate(
    module: nn.Module, activation: nn.Module, x: Tensor, offset: Tensor | None = None
) -> Tensor:
    """`activation(module(x + offset))`, for an offset of `[B, C]`."""
    is_fused = _is_patched(module) and is_stock(activation, nn.SiLU)
    result = group_norm(module, x, offset, True) if is_fused else None
    if result is not None:
        return result
    return activation(module(x if offset is None else x + offset[:, :, None, None]))


def conv_group_norm(conv: Any, module: nn.Module, x: Tensor, activation: nn.Module | None = None) -> Tensor:
    """`activation(module(conv(x)))`. PyTorch would add the convolution's bias in a pass of its own."""
    parameters = plain_parameters(conv, nn.Conv3d if x.dim() == 5 else nn.Conv2d)
    offset = None
    if (
        parameters is not None
        and x.dim() in (4, 5)
        and are_alike(x, *parameters)
        and not (torch.is_grad_enabled() or is_autocast(x))
        and paths.takes(IMAGE_PATH, x.device)
    ):
        weight, bias = parameters
        x = conv._conv_forward(x, weight, None)
        offset = None if bias is None else bias.expand(x.shape[:2])
    else:
        x = conv(x)
    silu = activation is not None and is_stock(activation, nn.SiLU)
    result = group_norm(module, x, offset, silu) if _is_patched(module) else None
    if result is None:
        silu, result = False, module(x if offset is None else x + offset[(..., *(None,) * (x.dim() - 2))])
    return result if silu or activation is None else activation(result)
