"""Rows in 8 bits with a scale each, and their GEMMs, for each format. The references accumulate in fp32."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..dispatch.limits import MAX_QUANTIZED_WIDTH, MAX_STACKED_MATRICES, ROTATION_BLOCK
from . import checks, norms
from .activations import activate
from .gemm import with_lora
from .registration import inference_op

E4M3 = torch.float8_e4m3fn
LARGEST = {E4M3: 448.0, torch.int8: 127.0}

Rows = tuple[Tensor, Tensor, Tensor]  # values, scales, and L2 norms or for INT8 an empty tensor


def output_dtype(float16: bool) -> torch.dtype:
    return torch.float16 if float16 else torch.bfloat16


def scale_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """A normal number, so that its inverse is finite and zeros stay zeros."""
    return (largest * (1 / LARGEST[dtype])).clamp(min=torch.finfo(torch.float32).tiny)


def rounded(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    return (scaled if dtype == E4M3 else scaled.round()).clamp(-LARGEST[dtype], LARGEST[dtype]).to(dtype)


def rotated(x: Tensor) -> Tensor:
    """Each block of columns times the orthogonal Hadamard matrix."""
    pair = x.new_tensor([[1, 1], [1, -1]])
    matrix = functools.reduce(torch.kron, [pair] * (ROTATION_BLOCK.bit_length() - 1)) / ROTATION_BLOCK**0.5
    with torch.autocast(x.device.type, enabled=False):
        return (x.unflatten(-1, (-1, ROTATION_BLOCK)) @ matrix).flatten(-2)


def per_row(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[:-1], dtype=torch.float32)


def _like_output(x: Tensor, x_scales: Tensor, weight: Tensor, *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=output_dtype(others[-2]))


def _like_qkv(x: Tensor, x_scales: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(_like_output(x, x_scales, weight, *others[-2:]) for weight in others[:9:3])


class Format:
    """Its ops are attributes, each with the arguments of the method of that name below."""

    def __init__(self, name: str, dtype: torch.dtype, width_multiple: int) -> None:
        self.name, self.dtype, self.width_multiple = name, dtype, width_multiple

        def register(reference: Any, fake: Any, path: str | None = None) -> Any:
            return inference_op(fake, path=path, name=f"{reference.__name__[1:]}_{name}")(reference)

        self.quantize = register(self._quantize, self._like_rows)
        self.quantize_stack = register(self._quantize_stack, lambda each: self._like_rows(torch.cat(each)))
        self.rmsnorm = register(self._rmsnorm, self._like_rows)
        self.add_rmsnorm = register(
            self._add_rmsnorm, lambda x, *_: (*self._like_rows(x), x.new_empty(x.shape))
        )
        self.adaln = register(self._adaln, self._like_rows)
        self.linear = register(self._linear, _like_output, "int8")
        self.linear_qkv = register(self._linear_qkv, _like_qkv, "int8")
        self.linear_glu = register(self._linear_glu, _like_output, "int8")

    def supports(self, width: int) -> bool:
        return width % self.width_multiple == 0 and 0 < width <= MAX_QUANTIZED_WIDTH

    def _like_rows(self, x: Tensor, *_: object) -> Rows:
        lengths = per_row(x) if self.dtype == E4M3 else x.new_empty(0, dtype=torch.float32)
        return x.new_empty(x.shape, dtype=self.dtype), per_row(x), lengths

    def _rows(self, x: Tensor, dtype: torch.dtype) -> Rows:
        if dtype not in (torch.float16, torch.bfloat16):
            raise ValueError("x must be float16 or bfloat16")
        if x.dim() == 0 or not self.supports(x.shape[-1]):
            raise ValueError(
                f"x must end in a multiple of {self.width_multiple}, up to {MAX_QUANTIZED_WIDTH}"
            )
        x = x.float() if self.dtype == E4M3 else rotated(x.float())
        scales = scale_for(x.abs().amax(-1), self.dtype)
        scaled = x * scales.reciprocal()[..., None]
        lengths = scaled.norm(dim=-1) * scales if self.dtype == E4M3 else x.new_empty(0)
        return rounded(scaled, self.dtype), scales, lengths

    def _quantize(self, x: Tensor) -> Rows:
        return self._rows(x, x.dtype)

    def _quantize_stack(self, matrices: list[Tensor]) -> Rows:
        if not 0 < len(matrices) <= MAX_STACKED_MATRICES:
            raise ValueError(f"matrices must be 1 to {MAX_STACKED_MATRICES}")
        return self._quantize(torch.cat(matrices))

    def _rmsnorm(self, x: Tensor, weight: Tensor | None, eps: float) -> Rows:
        return self._rows(norms.normalize(x, weight, eps), x.dtype)

    def _add_rmsnorm(
        self, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float
    ) -> tuple[Tensor, ...]:
        checks.same_dtype("residual", residual, x)
        total = x + residual
        return (*self._rmsnorm(total, weight, eps), total)

    def _adaln(
        self, x: Tensor, scale: Tensor, scale_table: Tensor | None, shift: Tensor, shift_table: Tensor | None,
        weight: Tensor | None, eps: float, centered: bool,
    ) -> Rows:  # fmt: skip
        terms = (scale, scale_table, shift, shift_table)
        return self._rows(norms.adaln_op.reference(x.float(), *terms, weight, eps, centered), x.dtype)

    def project(
        self,
        x: Tensor,
        x_scales: Tensor | None,
        layers: list[tuple[Tensor, Tensor | None, Tensor | None]],
        lora: tuple[Tensor | None, Tensor | None],
        float16: bool,
    ) -> list[Tensor]:
        """An operand that comes without scales is quantised first, but for a stored e4m3 weight in FP8."""
        if x_scales is None:
            x, x_scales, _ = self._quantize(x)
        outputs, dtype = [], output_dtype(float16)
        for weight, own_scales, bias in layers:
            checks.require(len(weight) % 8 == 0, "weight", "have a multiple of 8 rows")
            is_ready = own_scales is not None or weight.dtype == self.dtype == E4M3
            values, scales = (weight, own_scales) if is_ready else self._quantize(weight)[:2]
            for name, each in (("x", x), ("weight", values)):
                checks.require(each.dtype == self.dtype, name, "have the op's 8-bit format")
            with torch.autocast(x.device.type, enabled=False):
                out = x.float() @ values.float().T * x_scales[..., None] * (1.0 if scales is None else scales)
            outputs.append(out if bias is None else out + bias.float())
        return [each.to(dtype).float() for each in with_lora(outputs, dtype, *lora)]

    def _linear(
        self, x: Tensor, x_scales: Tensor | None, weight: Tensor, weight_scales: Tensor | None,
        bias: Tensor | None, activation: int, gate: Tensor | None, gate_table: Tensor | None,
        residual: Tensor | None, lora_x: Tensor | None, lora_weight: Tensor | None, float16: bool, arch: int,
    ) -> Tensor:  # fmt: skip
        (out,) = self.project(x, x_scales, [(weight, weight_scales, bias)], (lora_x, lora_weight), float16)
        return norms.gate_and_add(activate(out, activation), gate, gate_table, residual).to(
            output_dtype(float16)
        )

    def _linear_qkv(self, x: Tensor, x_scales: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
        """Each of the three has a weight, its scales and a bias."""
        *operands, lora_x, lora_weight, float16, _ = others
        layers = list(zip(operands[::3], operands[1::3], operands[2::3]))
        outputs = self.project(x, x_scales, layers, (lora_x, lora_weight), float16)
        return tuple(each.to(output_dtype(float16)) for each in outputs)

    def _linear_glu(self, x: Tensor, x_scales: Tensor | None, *others: Any) -> Tensor:
        """The gate, then the factor, has a weight, its scales and a bias."""
        *operands, activation, lora_x, lora_weight, float16, _ = others
        layers = list(zip(operands[::3], operands[1::3], operands[2::3]))
        gate, up = self.project(x, x_scales, layers, (lora_x, lora_weight), float16)
        return (activate(gate, activation) * up).to(output_dtype(float16))


FP8 = Format("fp8", E4M3, 16)
INT8 = Format("int8", torch.int8, ROTATION_BLOCK)
