"""Reads a step's tensors from single modules, and notes all that a graph of them would rest on."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ...dispatch.limits import VECTOR_BYTES
from ...fused import NormSpec
from ...fused.decode_step import StepLinear, StepNorm
from ...patching import linears, torchao
from ...patching.guards import are_alike, has_hooks, has_stock_code, mark_behind_hooks
from ...patching.trust import look_again
from . import coverage
from .coverage import NotCovered

# The first call that asks for hidden states leaves hooks from here behind. They are idle in other calls.
RECORDER_SOURCE = "transformers.utils.output_capturing"


class Reader:
    """Gives aliases of parameters: they follow changes in place, and keep the memory of replaced ones."""

    like: Tensor  # has the step's dtype and device

    def __init__(self, model: Any) -> None:
        look_again()
        self._model = model
        self.modules: list[nn.Module] = []  # all that the stock step would call
        self.parameters: list[Tensor] = []
        self.containers: list[Any] = []  # lists and dicts that those would read

    def projections(self, owner: Any, names: tuple[str, ...], widths: Any) -> tuple[StepLinear, ...]:
        """One layer stands for several of these widths, or for two halves."""
        layers = [self._linear(getattr(owner, name)) for name in names]
        if len(layers) == 1:
            widths = widths or [len(layers[0].weight) // 2] * 2
            fits = sum(widths) == len(layers[0].weight) and not any(each % 8 for each in widths)
            self.require(fits, getattr(owner, names[0]), "does not split into multiples of 8")
            layers = layers[0].split(widths)
        return tuple(map(_for_step, layers))

    def linear(self, module: Any) -> StepLinear:
        return _for_step(self._linear(module))

    def _linear(self, module: Any) -> linears.Linear:
        for each in module.modules():
            self._visit(each)
        try:
            found = linears.read(module)
        except linears.Unreadable as reason:
            self.require(str(reason) != linears.HOOKED, module, "has a wrapped forward")
            raise NotCovered(f"{self._name(module)} is among the layers that {reason}") from None
        if found.base is not module:
            self.containers += [each for each in vars(module).values() if isinstance(each, (list, dict))]
        if found.scales is None:
            self.require(found.compute_dtype is None, module, "is cast at every call")
            weight = self.alias(module, found.weight)
        else:
            self.containers += map(vars, torchao.holders_of(found.base.weight))
            is_beside = (found.dtype, found.weight.device) == (self.like.dtype, self.like.device)
            self.require(is_beside, module, "has another dtype, device or tensor type")
            weight, found = self._hold(module, found.weight), found._replace(scales=self._keep(found.scales))
        adapters = [
            linears.Adapter(
                self._keep(down), self._keep(up), self._keep(scale) if isinstance(scale, Tensor) else scale
            )
            for down, up, scale, _ in found.adapters or ()
        ]
        bias = None if found.bias is None else self.alias(module, found.bias)
        return found._replace(weight=weight, bias=bias, adapters=adapters or None)

    def norm(self, module: Any, width: int) -> StepNorm:
        spec = self.patched(module, NormSpec).spec
        self.require(
            not (spec.has_bias or spec.centered or spec.is_pytorchs), module, "is another kind of norm"
        )
        weight = self.alias(module, module.weight)
        self.require(weight.shape == (width,), module, "has a weight of another shape")
        return StepNorm(weight, getattr(module, spec.eps), spec.unit_offset)

    def alias(self, module: nn.Module, parameter: Tensor) -> Tensor:
        self.require(are_alike(self.like, parameter), module, "has another dtype, device or tensor type")
        return self._hold(module, parameter)

    def _hold(self, module: nn.Module, parameter: Tensor) -> Tensor:
        is_aligned = parameter.is_cpu or parameter.data_ptr() % VECTOR_BYTES == 0
        self.require(parameter.is_contiguous() and is_aligned, module, "is strided or misaligned")
        return self._keep(parameter)

    def _keep(self, tensor: Tensor) -> Tensor:
        self.parameters.append(tensor)
        return tensor.detach()

    def stock(self, module: nn.Module, class_name: str, role: str, reads: str = "") -> Any:
        self._visit(module)
        coverage.check_forward(module, class_name, role, reads)
        self.require(
            coverage.has_unwrapped_forward(module, self._model.dtype), module, "has a wrapped forward"
        )
        return module

    def plain(self, module: nn.Module, cls: type) -> Any:
        self._visit(module)
        self.require(type(module) is cls, module, "is adapted, quantised or replaced")
        self.require(has_stock_code(module), module, "has a wrapped forward")
        return module

    def patched(self, module: nn.Module, kind_of_spec: type) -> Any:
        self._visit(module)
        mark = mark_behind_hooks(module)
        self.require(
            mark is not None and type(mark.spec) is kind_of_spec, module, "is wrapped or not patched"
        )
        return mark

    def _visit(self, module: nn.Module) -> None:
        is_hooked = has_hooks(module, but_its_forward_hooks=True) or any(
            getattr(hook, "__module__", None) != RECORDER_SOURCE for hook in module._forward_hooks.values()
        )
        self.require(not is_hooked, module, "has hooks or is compiled")
        self.modules.append(module)

    def _name(self, module: nn.Module) -> str:
        return next((name for name, each in self._model.named_modules() if each is module), "") or "the model"

    def require(self, holds: bool, module: nn.Module, fault: str) -> None:
        if not holds:
            raise NotCovered(f"{self._name(module)} {fault}")


def _for_step(layer: linears.Linear) -> StepLinear:
    """Without its module, which a kept step must not hold."""
    return StepLinear(layer.weight, layer.scales, layer.bias, tuple(layer.adapters or ()))
