"""Argument checks, the same on every device. Each error starts with the argument's name."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def kind_of(value: object) -> str:
    return str(value.dtype) if isinstance(value, Tensor) else type(value).__name__


def require(holds: bool, name: str, rule: str) -> None:
    if not holds:
        raise ValueError(f"{name} must {rule}")


def floating(name: str, tensor: Tensor, min_dims: int = 0) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16 or float32, got {tensor.dtype}")
    if tensor.dim() < min_dims:
        raise ValueError(
            f"{name} must have at least {min_dims} dimension(s), got shape {tuple(tensor.shape)}"
        )


def on_device(name: str, tensor: Tensor, first: Tensor) -> None:
    if tensor.device != first.device:
        raise ValueError(f"{name} is on {tensor.device}, but the first input is on {first.device}")


def beside(name: str, tensor: Tensor, first: Tensor) -> None:
    """Of any supported dtype, on the device of the op's first input."""
    floating(name, tensor)
    on_device(name, tensor, first)


def same_dtype(name: str, tensor: Tensor, first: Tensor) -> None:
    beside(name, tensor, first)
    if tensor.dtype != first.dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but the first input is {first.dtype}")


def has_shape(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")


def twin(name: str, tensor: Tensor, first: Tensor) -> None:
    same_dtype(name, tensor, first)
    has_shape(name, tensor, first.shape)


def one_row(name: str, tensor: Tensor | None, first: Tensor) -> None:
    if tensor is not None:
        beside(name, tensor, first)
        has_shape(name, tensor, first.shape[-1:])


def can_broadcast(sizes: Sequence[int], shape: Sequence[int]) -> bool:
    return len(sizes) <= len(shape) and all(
        size == 1 or size == full for size, full in zip(reversed(sizes), reversed(shape))
    )


def broadcasts(name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if not can_broadcast(tensor.shape, shape):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, which does not broadcast to {tuple(shape)}"
        )


def number(name: str, value: float) -> float:
    """As the ops take it: NumPy's scalars are numbers too."""
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    try:
        return value if isinstance(value, torch.SymFloat) else float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float") from None


def is_integer(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt, numbers.Integral)) and not isinstance(value, bool)


def integer(value: int) -> int:
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def flag(name: str, value: bool) -> bool:
    one_of(name, value, (False, True))
    return bool(value)


def epsilon(eps: float) -> float:
    eps = number("eps", eps)
    if not eps >= 0:
        raise ValueError(f"eps must be zero or more, got {eps}")
    return eps


def one_of(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}")
