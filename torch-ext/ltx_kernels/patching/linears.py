"""Reads what a linear layer computes on this call, through PEFT's LoRA and diffusers' layerwise casting."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..ops import weights
from . import guards
from .marks import is_class_forward
from .stock_code import qualified_name, source_of

_LORA = "peft.tuners.lora.layer.Linear"
_LORA_READS = "base_layer lora_A lora_B lora_dropout lora_variant scaling"
_HOOKS = "diffusers.hooks.hooks"
_CASTING = "diffusers.hooks.layerwise_casting"

# Each completes "these layers ...".
HOOKED = "have hooks, as sequential and leaf offload add"
FOREIGN = "are quantised, or have an adapter that is not a LoRA"
VARIANT = "have DoRA or another variant of LoRA"
BIASED = "have a LoRA with a bias"
DROPPING = "have a LoRA whose dropout is active"
MISMATCHED = "have weights whose shapes, dtypes or devices do not agree"
UNMERGING = "have a disabled LoRA that is still merged"


class Adapter(NamedTuple):
    """It adds `scale * x @ down.T @ up.T`."""

    down: Tensor
    up: Tensor
    scale: float | Tensor  # a tensor once PEFT has prepared for hot-swapping


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    base: nn.Module  # holds the two
    compute_dtype: torch.dtype | None = None  # if they are stored in 8 bits
    adapters: list[Adapter] | None = None  # never empty

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype if self.compute_dtype is None else self.compute_dtype


class Unreadable(Exception):
    """Holds the reason why a layer has to be called."""


def _casting_hook(module: nn.Module, name: str) -> Any:
    """The hook of this class, if calling the module runs it around the stock `forward`, and nothing else."""
    forward, registry = vars(module).get("forward"), vars(module).get("_diffusers_hook")
    if type(forward) is not functools.partial or registry is None or len(registry._fn_refs) != 1:
        raise Unreadable(HOOKED)
    (link,), (hook,) = registry._fn_refs, registry.hooks.values()
    wrapper: Any = forward.func
    methods = (link.pre_forward, link.post_forward, getattr(hook, "new_forward", link.pre_forward))
    if not (
        qualified_name(type(hook)) == f"{_CASTING}.{name}"
        and all(source_of(getattr(each, "__func__", None)) in (_CASTING, _HOOKS) for each in methods)
        and source_of(wrapper) == _HOOKS
        and wrapper.__closure__[0].cell_contents is link  # a deep copy still runs the original's
        and forward.args == (module,)
        and is_class_forward(module, link.original_forward or link.forward)
        and not guards.has_hooks(module)
        and guards.has_vetted_class(module)
    ):
        raise Unreadable(HOOKED)
    return hook


def _read_dense(layer: Any) -> Linear:
    parameters = guards.plain_parameters(layer, nn.Linear)
    if parameters is not None:
        if not guards.are_plain(*parameters):
            raise Unreadable(FOREIGN)
        return Linear(*parameters, layer)
    if type(layer) is not nn.Linear:
        raise Unreadable(FOREIGN)
    if torch.compiler.is_compiling():  # it cannot look into a hook, and fuses the casts itself
        raise Unreadable(HOOKED)
    hook = _casting_hook(layer, "LayerwiseCastingHook")
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
    if (
        weight is None
        or not guards.are_plain(weight, bias)
        or hook.storage_dtype not in weights.STORAGE_DTYPES
    ):
        raise Unreadable(HOOKED)
    for each in (weight,) if bias is None else (weight, bias):
        # In any other dtype, the hook would round it after the call.
        if each.dtype != hook.storage_dtype or each.device != weight.device or not weights.supports(each):
            raise Unreadable(MISMATCHED)
    return Linear(weight, bias, layer, hook.compute_dtype)


def _read_adapter(layer: Any, name: str, base: Linear, casts_input: bool) -> Adapter:
    children = layer._modules
    if name in layer.lora_variant:
        raise Unreadable(VARIANT)
    dropout = children["lora_dropout"]._modules[name]
    if not (guards.runs_stock(dropout) if type(dropout) is nn.Identity else guards.is_idle_dropout(dropout)):
        raise Unreadable(DROPPING if dropout.training else HOOKED)
    down, up = _read_dense(children["lora_A"]._modules[name]), _read_dense(children["lora_B"]._modules[name])
    if down.bias is not None or up.bias is not None:
        raise Unreadable(BIASED)
    (n, k), device, scale = base.weight.shape, base.weight.device, layer.scaling[name]
    input_dtype = down.weight.dtype if casts_input else base.dtype
    if not (
        input_dtype == down.dtype == up.dtype
        and input_dtype not in weights.STORAGE_DTYPES
        and down.weight.shape[1:] == (k,)
        and up.weight.shape == (n, down.weight.shape[0])
        and down.weight.shape[0] > 0
        and down.weight.device == up.weight.device == device
        and weights.supports(down.weight)
        and weights.supports(up.weight)
        and (
            isinstance(scale, (int, float))
            or (
                type(scale) is Tensor
                and (scale.shape, scale.dtype, scale.device) == ((), torch.float32, device)
            )
        )
    ):
        raise Unreadable(MISMATCHED)
    return Adapter(down.weight, up.weight, scale)


def read(layer: Any) -> Linear:
    """Raises `Unreadable` where calling the layer could do anything else, an error included."""
    if type(layer) is nn.Linear or qualified_name(type(layer)) != _LORA:
        return _read_dense(layer)
    casts_input = getattr(layer, "cast_input_dtype_enabled", True)
    guards.vet_wrapper(layer, "x args kwargs", _LORA_READS)
    if not guards.runs_stock(layer):
        if torch.compiler.is_compiling():
            raise Unreadable(HOOKED)
        _casting_hook(layer, "PeftInputAutocastDisableHook")
        casts_input = False
    base = _read_dense(layer._modules["base_layer"])
    if layer.merged and layer.disable_adapters:
        raise Unreadable(UNMERGING)
    if layer.merged or layer.disable_adapters:
        return base
    names = [name for name in layer.active_adapters if name in layer._modules["lora_A"]._modules]
    adapters = [_read_adapter(layer, name, base, casts_input) for name in names] if names else None
    return Linear(base.weight, base.bias, base.base, base.compute_dtype, adapters)


def is_wrapped(module: nn.Module) -> bool:
    """Whether it may be a linear layer, but is no plain one."""
    return "forward" in vars(module) if type(module) is nn.Linear else qualified_name(type(module)) == _LORA
