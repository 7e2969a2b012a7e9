"""Under autocast, PyTorch's norms return fp32, which the GEMM or attention after them rounds again."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from ..patching.guards import autocast_dtype, is_autocast, is_plain_tensor
from ..patching.pending import Activation, Pending, like, value


class PendingWide(Pending):
    """Its value is the stock one. Whoever would round that at once takes `narrow`, and stock never runs."""

    def __init__(self, narrow: Activation, stock: Callable[[], Tensor]) -> None:
        self.narrow, self.shape, self.like = narrow, narrow.shape, like(narrow)
        self._stock: Callable[[], Tensor] | None = stock

    def value(self) -> Tensor:
        if self._stock is not None:
            self._value, self._stock = self._stock(), None
        return self._value


def as_wide_as(norm: nn.Module | None, x: Activation) -> Activation:
    """For attention's output, which diffusers casts to the dtype that the norm of q gave."""
    kind = like(x)
    if not is_autocast(kind) or type(norm) not in (nn.RMSNorm, nn.LayerNorm):
        return x
    function = functional.rms_norm if type(norm) is nn.RMSNorm else functional.layer_norm
    return PendingWide(x, lambda: (rows := value(x)).to(function(rows.new_empty(0, 1), (1,)).dtype))


def narrowed(x: Activation) -> Activation:
    return x.narrow if isinstance(x, PendingWide) else x


def as_gemm_input(x: Activation) -> Activation:
    """In the dtype that autocast would give it."""
    x, dtype = narrowed(x), autocast_dtype(like(x))
    if dtype is None or like(x).dtype == dtype or not is_plain_tensor(like(x)):
        return x
    return value(x).to(dtype)
