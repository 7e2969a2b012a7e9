"""Reads torchao's weight-only tensors: INT8 or e4m3 values with a scale for each row."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..ops.weights import supports_scaled
from .stock_code import qualified_name

_CURRENT = ("torchao.quantization.Int8Tensor", "torchao.quantization.Float8Tensor")
_AFFINE = "torchao.dtypes.affine_quantized_tensor.AffineQuantizedTensor"  # INT8's default until 0.17


def holders_of(weight: Any) -> list[Any]:
    """The objects whose attributes `values_and_scales` reads."""
    return [weight, weight.tensor_impl] if qualified_name(type(weight)) == _AFFINE else [weight]


def values_and_scales(weight: Any) -> tuple[Tensor, Tensor] | None:
    """None if a linear layer would do more with it than that, such as quantise its input."""
    name = qualified_name(type(weight))
    if name in _CURRENT:
        if weight.act_quant_kwargs is not None or getattr(weight, "act_pre_scale", None) is not None:
            return None
        values, scales = weight.qdata, weight.scale
    elif name == _AFFINE and type(weight._layout).__name__ == "PlainLayout":
        has_all_integers = weight.quant_min in (None, -128) and weight.quant_max in (None, 127)
        if not has_all_integers or weight.zero_point_domain.name != "INT":
            return None
        values, scales = weight.tensor_impl.int_data, weight.tensor_impl.scale
    else:
        return None
    shape = weight.shape  # each look at a subclass passes through Python
    is_by_row = list(weight.block_size) == [1, shape[-1]] and values.shape == shape
    is_plain = type(values) is type(scales) is Tensor
    return (values, scales) if is_by_row and is_plain and supports_scaled(values, scales) else None
