"""What the patches of diffusers' attention modules share. Each mirrors a stock processor."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, ClassVar

from torch import Tensor, nn

from ..ops.unchecked import attention
from . import fp8
from .choice import takes_fp8, takes_our_attention
from .forwards import Patch
from .fp8 import Quantized
from .hidden import Hidden, Modulation, add_projection
from .plain import bare_patch, is_idle_dropout
from .products import project, project_kv, project_qkv
from .stock_code import NotStock, StockCode, defining_class, mirrored, source_of

BACKENDS_SOURCE = "diffusers.models.attention_dispatch"


class ProcessorPatch(Patch):
    reads = "processor"
    processors: ClassVar[dict[str, str]]  # the stock ones by name, with their signatures
    processor_reads: ClassVar[str]

    fp8_layers = "to_q to_k to_v to_out.0 to_qkv add_q_proj add_k_proj add_v_proj to_added_qkv to_add_out"

    @classmethod
    def vet(cls, module: Any) -> list[StockCode]:
        cls._vet_processor(type(module.processor), module)
        return super().vet(module)

    @classmethod
    def _vet_processor(cls, processor: type, module: nn.Module) -> StockCode:
        signature = cls.processors.get(processor.__name__)
        if signature is None or processor.__module__ != defining_class(module).__module__:
            raise NotStock(f"custom processor {processor.__name__}")
        return mirrored(processor, "__call__", module, (signature,), cls.processor_reads)

    @classmethod
    def study(cls, module: Any) -> dict[str, Any]:
        """Pipelines switch between the stock processors as they run."""
        source = sys.modules[defining_class(module).__module__]
        processors = []
        for processor in filter(None, map(vars(source).get, cls.processors)):
            with contextlib.suppress(NotStock):
                processors.append((processor, processor.__call__, cls._vet_processor(processor, module)))
        return {"source": source, "processors": tuple(processors)}

    def heads(self, *args: Any, **kwargs: Any) -> Tensor | Quantized | None:
        """All of the call but the output projection, or None if the call is one for the stock code."""
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        attended = self.heads(*args, **kwargs)
        return self.stock(*args, **kwargs) if attended is None else self.output(attended)

    def output(self, attended: Tensor | Quantized) -> Tensor:
        projection, dropout = self.module.to_out
        return dropout(project(projection, attended, self.fp8))

    def add_output(self, residual: Tensor, gate: Modulation | None, attended: Tensor | Quantized) -> Hidden:
        projection, dropout = self.module.to_out
        if not is_idle_dropout(dropout):
            return Hidden(residual, self.output(attended), gate)
        return add_projection(residual, projection, attended, gate, self.fp8)

    def is_replayable(self) -> bool:
        return self.has_stock_processor() and self.has_default_backend()

    def has_stock_processor(self) -> bool:
        processor = type(self.module.processor)
        for known, call, code in self.facts.processors:
            if processor is known:
                return processor.__call__ is call and code.is_intact(self.module)
        return False

    def project(self, x: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        attn = self.module
        if context is None:
            return project_qkv(attn.to_q, attn.to_k, attn.to_v, x, self.fp8)
        return project(attn.to_q, x, self.fp8), *project_kv(attn.to_k, attn.to_v, context)

    def mask_of_heads(self, mask: Tensor | None, key: Tensor) -> Tensor | None:
        """As `[B, H, 1 or Sq, Sk]`. A mask over the keys is not copied for each head."""
        if mask is None:
            return None
        batch, keys, heads, _ = key.shape
        if mask.shape == (batch, 1, keys):
            return mask[:, None].expand(-1, heads, -1, -1)
        mask = self.module.prepare_attention_mask(mask, keys, batch)
        return mask.view(batch, heads, -1, mask.shape[-1])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """Of `[B, S, H, D]` tensors."""
        if self.has_default_backend() and takes_our_attention(query, key, value, mask):
            return attention(query, key, value, mask, None, query.shape[-1] ** -0.5, False, 0, False, 0)[0]
        return self.attend_as_stock(query, key, value, mask).to(query.dtype)

    def attend_for_output(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> Tensor | Quantized:
        """The heads side by side, in FP8 if the output projection takes that."""
        if (
            self.fp8
            and self.has_default_backend()
            and takes_our_attention(query, key, value, mask)
            and takes_fp8(query[:, :, 0], self.module.to_out[0])
        ):
            return fp8.attend(query, key, value, mask, query.shape[-1] ** -0.5, False)
        return self.attend(query, key, value, mask).flatten(2)

    def has_default_backend(self) -> bool:
        """Our kernel stands in for the default backend alone: any other is the user's choice."""
        raise NotImplementedError

    def attend_as_stock(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        raise NotImplementedError


class DispatchingPatch(ProcessorPatch):
    """For processors that leave attention to the backend that the user has chosen."""

    @classmethod
    def study(cls, module: Any) -> dict[str, Any]:
        facts = super().study(module)
        registry = sys.modules[BACKENDS_SOURCE]._AttentionBackendRegistry
        native = registry._backends["native"]
        return {
            **facts,
            "backends": registry,
            "native": native if source_of(native) == BACKENDS_SOURCE else None,
        }

    def has_default_backend(self) -> bool:
        processor = self.module.processor
        is_unset = processor._attention_backend is None and processor._parallel_config is None
        return is_unset and self.facts.backends.get_active_backend()[1] is self.facts.native

    def attend_as_stock(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        processor = self.module.processor
        choices = {"backend": processor._attention_backend, "parallel_config": processor._parallel_config}
        return self.facts.source.dispatch_attention_fn(query, key, value, attn_mask=mask, **choices)


def add_attention(
    module: nn.Module, residual: Tensor, gate: Modulation | None, *args: Any, **kwargs: Any
) -> Hidden:
    """`residual + gate * module(*args, **kwargs)`. Pass the arguments as the stock block does, for hooks."""
    patch = bare_patch(module, ProcessorPatch)
    attended = None if patch is None else patch.heads(*args, **kwargs)
    if patch is None or attended is None:
        return Hidden(residual, module(*args, **kwargs), gate)
    return patch.add_output(residual, gate, attended)
