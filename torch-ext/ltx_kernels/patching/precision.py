"""What a model may run in 8 bits."""

from __future__ import annotations

from typing import NamedTuple

from ..ops.quantized import FP8, INT8, Format


class Precision(NamedTuple):
    gemm: Format | None = None  # of the large ones
    int8_attention: bool = False  # where it is long

    @classmethod
    def of(cls, fp8: object, int8: object) -> Precision:
        """From `patch`'s arguments."""
        if not isinstance(fp8, bool):
            raise TypeError(f"fp8 must be True or False, got {type(fp8).__name__}")
        choices = 'int8 must be True, False, "linear" or "attention"'
        if not isinstance(int8, (bool, str)):
            raise TypeError(f"{choices}, got {type(int8).__name__}")
        if int8 not in (True, False, "linear", "attention"):
            raise ValueError(f"{choices}, got {int8!r}")
        if fp8 and int8 in (True, "linear"):
            raise ValueError(
                f'int8 must be False or "attention" with fp8=True, got {int8!r}: a GEMM has one format'
            )
        return cls(FP8 if fp8 else INT8 if int8 in (True, "linear") else None, int8 in (True, "attention"))
