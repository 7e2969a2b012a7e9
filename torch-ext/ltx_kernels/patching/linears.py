"""Reads what a linear layer computes on this call, through PEFT's LoRA and weights stored in 8 bits."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..dispatch.limits import MAX_PIECE_ELEMENTS
from ..ops import weights
from ..ops.checks import DTYPES
from . import guards, torchao
from .marks import is_class_forward
from .stock_code import qualified_name, source_of
from .trust import is_trusted

_LORA = "peft.tuners.lora.layer.Linear"
_LORA_READS = "base_layer lora_A lora_B lora_dropout lora_variant scaling"
_HOOKS = "diffusers.hooks.hooks"
_CASTING = "diffusers.hooks.layerwise_casting"

# Each completes "these layers ...".
HOOKED = "have hooks, as sequential and leaf offload add"
FOREIGN = "are quantised in a way that is not known, or have an adapter that is not a LoRA"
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
    dropout: nn.Module | None = None  # of x, if it is active


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    base: nn.Module  # holds the two
    compute_dtype: torch.dtype | None = None  # if they are stored in 8 bits
    adapters: list[Adapter] | None = None  # never empty
    scales: Tensor | None = None  # of the stored weight's rows; its bias then has `compute_dtype`

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype if self.compute_dtype is None else self.compute_dtype

    def has_dropout(self) -> bool:
        return self.adapters is not None and any(each.dropout is not None for each in self.adapters)

    def split(self, widths: list[int]) -> list[Linear]:
        """The layers that give each of these runs of outputs."""
        rows = self.weight.split_with_sizes(widths)
        biases, scales = [
            [None] * len(widths) if each is None else each.split_with_sizes(widths)
            for each in (self.bias, self.scales)
        ]
        ups = [each.up.split_with_sizes(widths) for each in self.adapters or ()]
        adapters = [
            self.adapters and [each._replace(up=up[index]) for each, up in zip(self.adapters, ups)]
            for index in range(len(widths))
        ]
        return [
            Linear(weight, bias, self.base, self.compute_dtype, own, row_scales)
            for weight, bias, own, row_scales in zip(rows, biases, adapters, scales)
        ]


class Unreadable(Exception):
    """Holds the reason why a layer has to be called."""


@functools.cache
def _is_stock_hook(name: str, cls: Any, *methods: object) -> bool:
    is_stock = all(source_of(each) in (_CASTING, _HOOKS) for each in methods)
    return is_stock and qualified_name(cls) == f"{_CASTING}.{name}"


def _has_wrapper(module: nn.Module) -> bool:
    """torch.compile cannot look into a hook, and fuses the casts itself."""
    return not torch.compiler.is_compiling() and type(module.__dict__.get("forward")) is functools.partial


def _casting_hook(module: nn.Module, name: str) -> Any:
    """The hook of this class, if calling the module runs it around the stock `forward`, and nothing else."""
    forward = module.__dict__["forward"]
    try:
        registry = module.__dict__["_diffusers_hook"]
        (link,), (hook,), (cell,) = registry._fn_refs, registry.hooks.values(), forward.func.__closure__
        methods = [link.pre_forward.__func__, link.post_forward.__func__]
        if link.original_forward is not None:
            methods.append(link.forward.func.__func__)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise Unreadable(HOOKED) from None
    cls: Any = type(hook)
    if not (
        _is_stock_hook(name, cls, *methods)
        and source_of(forward.func) == _HOOKS
        and cell.cell_contents is link  # a deep copy still runs the original's
        and forward.args == (module,)
        and is_class_forward(module, link.original_forward or link.forward)
        and guards.is_stock_beneath_forward(module)
    ):
        raise Unreadable(HOOKED)
    return hook


def usual(layer: Any) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of a layer that is plain in every way, in the fewest steps. If None, `read` it."""
    if type(layer) is nn.Linear and is_trusted(layer):
        own: Any = layer._parameters
        weight, bias = own.get("weight"), own.get("bias", False)
        if type(weight) is nn.Parameter and (
            bias is None or (type(bias) is nn.Parameter and bias.shape == (weight.shape[0],))
        ):
            return weight, bias
    return None


def _read_stored(layer: Any) -> Linear:
    hook = _casting_hook(layer, "LayerwiseCastingHook")
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
    if not guards.are_plain(weight, bias) or hook.storage_dtype not in weights.STORAGE_DTYPES:
        raise Unreadable(HOOKED)
    for each in (weight,) if bias is None else (weight, bias):
        # In any other dtype, the hook would round it after the call.
        if each.dtype != hook.storage_dtype or each.device != weight.device or not weights.supports(each):
            raise Unreadable(MISMATCHED)
    return Linear(weight, bias, layer, hook.compute_dtype)


def _read_dense(layer: Any) -> Linear:
    if type(layer) is not nn.Linear:
        raise Unreadable(FOREIGN)
    own: Any = layer._parameters
    weight, bias = own.get("weight"), own.get("bias")
    if (
        weight is not None and bias is not None and bias.shape != weight.shape[:1]
    ):  # PyTorch would broadcast it
        raise Unreadable(MISMATCHED)
    if not is_trusted(layer):
        if _has_wrapper(layer):
            return _read_stored(layer)
        if not guards.runs_stock(layer):
            raise Unreadable(HOOKED)
    if "weight" not in own or "bias" not in own:
        raise Unreadable(FOREIGN)
    if guards.are_plain(weight, bias):
        return Linear(weight, bias, layer)
    stored = None if torch.compiler.is_compiling() else torchao.values_and_scales(weight)
    if stored is None:
        raise Unreadable(FOREIGN)
    if bias is not None and not (
        guards.is_plain_tensor(bias) and (bias.dtype, bias.device) == (weight.dtype, stored[0].device)
    ):
        raise Unreadable(MISMATCHED)
    return Linear(stored[0], bias, layer, weight.dtype, None, stored[1])


def _read_matrix(layer: Any) -> tuple[Tensor, torch.dtype]:
    """One of an adapter's two, and the dtype that it computes in."""
    if (own := usual(layer)) and own[1] is None:
        return own[0], own[0].dtype
    found = _read_dense(layer)
    if found.scales is not None:
        raise Unreadable(FOREIGN)
    if found.bias is not None:
        raise Unreadable(BIASED)
    return found.weight, found.dtype


def _read_adapter(layer: Any, name: str, base: Linear, casts_input: bool, may_drop: bool) -> Adapter:
    children = layer._modules
    if name in layer.lora_variant:
        raise Unreadable(VARIANT)
    dropout = children["lora_dropout"]._modules[name]
    is_idle = guards.runs_stock(dropout) if type(dropout) is nn.Identity else guards.is_idle_dropout(dropout)
    if not is_idle and not (may_drop and guards.is_stock(dropout, nn.Dropout) and not dropout.inplace):
        raise Unreadable(DROPPING if dropout.training else HOOKED)
    down, down_dtype = _read_matrix(children["lora_A"]._modules[name])
    up, up_dtype = _read_matrix(children["lora_B"]._modules[name])
    scale, device, (n, k), sizes = layer.scaling[name], base.weight.device, base.weight.shape, down.shape
    if not (
        (sizes, up.shape, down.device, up.device) == ((sizes[0], k), (n, sizes[0]), device, device)
        and (down.dtype if casts_input else base.dtype) == down_dtype == up_dtype
        and up_dtype in DTYPES
        and 0 < sizes[0] * max(n, k) <= MAX_PIECE_ELEMENTS
        and down.is_contiguous()
        and up.is_contiguous()
        and (isinstance(scale, (int, float)) or _is_scalar_on(device, scale))
    ):
        raise Unreadable(MISMATCHED)
    return Adapter(down, up, scale, None if is_idle else dropout)


def _is_scalar_on(device: torch.device, scale: object) -> bool:
    return type(scale) is Tensor and (scale.shape, scale.dtype, scale.device) == ((), torch.float32, device)


def read(layer: Any, may_drop: bool = False) -> Linear:
    """Raises `Unreadable` where calling the layer could do anything else, an error included."""
    if type(layer) is nn.Linear or qualified_name(type(layer)) != _LORA:
        return _read_dense(layer)
    casts_input = getattr(layer, "cast_input_dtype_enabled", True)
    if not is_trusted(layer):
        guards.vet_wrapper(layer, "x args kwargs", _LORA_READS)
        if _has_wrapper(layer):
            _casting_hook(layer, "PeftInputAutocastDisableHook")
            casts_input = False
        elif not guards.runs_stock(layer):
            raise Unreadable(HOOKED)
    inner = layer._modules["base_layer"]
    base = Linear(*own, inner) if (own := usual(inner)) else _read_dense(inner)
    is_merged, is_disabled = layer.merged, layer.disable_adapters
    if is_merged and is_disabled:
        raise Unreadable(UNMERGING)
    if is_merged or is_disabled:
        return base
    names = [name for name in layer.active_adapters if name in layer._modules["lora_A"]._modules]
    adapters = [_read_adapter(layer, name, base, casts_input, may_drop) for name in names] if names else None
    return Linear(base.weight, base.bias, base.base, base.compute_dtype, adapters, base.scales)


def is_wrapped(module: nn.Module) -> bool:
    """Whether it may be a linear layer, but is no plain one."""
    return "forward" in vars(module) if type(module) is nn.Linear else qualified_name(type(module)) == _LORA
