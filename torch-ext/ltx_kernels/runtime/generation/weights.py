"""Reads from a model, anew for each call, all that a step needs."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ...dispatch import paths
from ...dispatch.limits import VECTOR_BYTES
from ...fused import NormSpec
from ...fused.decoder import DecoderSpec, Parameters, StepLayer, StepNorm
from ...fused.mlp import activation_of
from ...ops import decode
from ...patching.guards import are_alike, has_hooks, has_stock_code, is_stock_sdpa, mark_behind_hooks
from ...patching.stock_code import qualified_name
from . import coverage
from .coverage import NotCovered, require

# The first call that asks for hidden states leaves hooks from here behind. They are idle in other calls.
RECORDER_SOURCE = "transformers.utils.output_capturing"


def _fingerprint(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_fingerprint, value))
    return (value.data_ptr(), value.shape) if isinstance(value, Tensor) else value


def _number(holder: object, name: str) -> float:
    """A factor that the family may not have."""
    number = getattr(holder, name) if name else 1
    require(isinstance(number, (int, float)), f"{name} is not a number")
    return number


class Weights:
    """Aliases of the parameters: they follow changes in place, and keep the memory of replaced ones."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.modules: list[nn.Module] = []  # all that the stock step would call
        self.parameters: list[Tensor] = []
        names = map(qualified_name, reversed(type(model).__mro__))
        self._prefix = next(name for name in names if name.endswith("ForCausalLM")).removesuffix(
            "ForCausalLM"
        )
        self._stock(model, "ForCausalLM")
        layers = list(model.model.layers)[: model.model.config.num_hidden_layers]
        require(layers, "the model has no layers")
        spec = self._patched(layers[0], DecoderSpec).spec
        body = self._stock(model.model, "Model", spec.embedding_factor)
        self.embedding_factor = _number(body, spec.embedding_factor)
        self.logits_divisor = _number(model.config, spec.logits_divisor)
        self.short_context = getattr(model.config, spec.short_context, None)
        self.rotary = self._stock(body.rotary_emb, "RotaryEmbedding")
        table = self._plain(body.embed_tokens, nn.Embedding)
        require(table.max_norm is None, "the embedding has a max_norm")
        coverage.check_device(table.weight)
        require(not paths.is_ruled_out(table), "its kernels FAILED in selftest()")
        self.embedding = table.weight
        self.embedding = self._alias(table, table.weight)
        width = self.embedding.shape[1]
        require(decode.supports_k(width), f"its kernels do not take a hidden size of {width}")

        self.modules.append(body.layers)
        self.layers = tuple(self._layer(index, layer, body.config) for index, layer in enumerate(layers))
        self.head_dim = getattr(layers[0], spec.attention).head_dim
        require(
            decode.supports_head_dim(self.head_dim), f"its kernels do not take a head_dim of {self.head_dim}"
        )
        require(2 * len(self.rotary.inv_freq) == self.head_dim, "RoPE turns only a part of each head")
        self.norm = self._norm(body.norm, width)
        self.head = self._linear(model.lm_head)

    def fingerprint(self) -> object:
        """All of the model that a recorded step has built in. It holds no tensor."""
        parts = (self.embedding, self.layers, self.norm, self.head, self.head_dim)
        return _fingerprint(parts), self.embedding.dtype, self.embedding.device

    def _layer(self, index: int, layer: Any, config: Any) -> StepLayer:
        spec = self._patched(layer, DecoderSpec).spec
        attn, mlp, width = getattr(layer, spec.attention), getattr(layer, spec.mlp), self.embedding.shape[1]
        marks = self._patched(attn, DecoderSpec), self._patched(mlp, DecoderSpec)
        require(all(mark.spec is spec for mark in marks), "a layer has parts of another family")
        is_sdpa = marks[0].facts.is_sdpa(marks[0].facts.function(attn))
        require(is_sdpa, f"the attention implementation is {attn.config._attn_implementation}")
        require(is_stock_sdpa(), "scaled_dot_product_attention is replaced")
        require(getattr(config, "is_causal", True), "attention is not causal")
        require(attn.layer_idx == index, "the layers are out of their order")
        require(not (attn.training and attn.attention_dropout), "attention has dropout")
        require(not (layer.training and layer.gradient_checkpointing), "gradient checkpointing is on")

        head_norms = tuple(self._norm(getattr(attn, name), attn.head_dim) for name in spec.qkv.norms)
        require(len({each.eps for each in head_norms}) < 2, "the norms of q and k differ in eps")
        window = spec.window and spec.window(attn)
        # sdpa gets its window through the mask, and the model makes that from its config.
        if hasattr(attn, "sliding_window") and hasattr(config, "layer_types"):
            masked = config.sliding_window if config.layer_types[index] == "sliding_attention" else None
            require(window == masked, "a layer's window is not its config's")
        for dropout in (getattr(layer, name) for name in spec.dropouts):
            self._require(not (self._plain(dropout, nn.Dropout).training and dropout.p), dropout, "is active")
        function = getattr(mlp, spec.activation)
        activation = activation_of(self._plain(function, type(function)))
        self._require(activation is not None, function, "is an unknown activation")
        gate, up = self._projections(mlp, spec.glu, None)
        require(len(gate[0]) % 8 == 0, "the MLP's width is no multiple of 8")
        return StepLayer(
            self._norm(getattr(layer, spec.attention_norm), width),
            self._projections(attn, spec.qkv.projections, spec.qkv.widths and spec.qkv.widths(attn)),
            head_norms,
            not spec.has_rope or bool(getattr(attn, spec.has_rope)),
            attn.scaling,
            window or 0,
            self._linear(getattr(attn, spec.out)),
            self._norm(getattr(layer, spec.mlp_norm), width),
            gate,
            up,
            activation or 0,
            self._linear(getattr(mlp, spec.down)),
            _number(layer, spec.residual_factor),
        )

    def _projections(self, owner: Any, names: tuple[str, ...], widths: Any) -> tuple[Parameters, ...]:
        """One layer stands for several of these widths, or for two halves."""
        layers = [self._linear(getattr(owner, name)) for name in names]
        if len(layers) > 1:
            return tuple(layers)
        weight, bias = layers[0]
        widths = widths or [len(weight) // 2] * 2
        fits = sum(widths) == len(weight) and not any(each % 8 for each in widths)
        self._require(fits, getattr(owner, names[0]), "does not split into multiples of 8")
        return tuple(zip(weight.split(widths), [None] * len(widths) if bias is None else bias.split(widths)))

    def _linear(self, module: Any) -> Parameters:
        bias = self._plain(module, nn.Linear).bias
        return self._alias(module, module.weight), None if bias is None else self._alias(module, bias)

    def _norm(self, module: Any, width: int) -> StepNorm:
        spec = self._patched(module, NormSpec).spec
        self._require(spec == NormSpec(spec.eps, promotes=True), module, "is another kind of norm")
        weight = self._alias(module, module.weight)
        self._require(weight.shape == (width,), module, "has a weight of another shape")
        return StepNorm(weight, getattr(module, spec.eps))

    def _alias(self, module: nn.Module, parameter: Tensor) -> Tensor:
        self._require(
            are_alike(self.embedding, parameter), module, "has another dtype, device or tensor type"
        )
        is_aligned = parameter.is_cpu or parameter.data_ptr() % VECTOR_BYTES == 0
        self._require(parameter.is_contiguous() and is_aligned, module, "is strided or misaligned")
        self.parameters.append(parameter)
        return parameter.detach()

    def _stock(self, module: nn.Module, ending: str, reads: str = "") -> Any:
        self._visit(module)
        coverage.check_forward(module, self._prefix, ending, reads)
        self._require(
            coverage.has_unwrapped_forward(module, self._model.dtype), module, "has a wrapped forward"
        )
        return module

    def _plain(self, module: nn.Module, cls: type) -> Any:
        self._visit(module)
        self._require(type(module) is cls, module, "is adapted, quantised or replaced")
        self._require(has_stock_code(module), module, "has a wrapped forward")
        return module

    def _patched(self, module: nn.Module, kind_of_spec: type) -> Any:
        self._visit(module)
        mark = mark_behind_hooks(module)
        self._require(
            mark is not None and type(mark.spec) is kind_of_spec, module, "is wrapped or not patched"
        )
        return mark

    def _visit(self, module: nn.Module) -> None:
        is_hooked = has_hooks(module, but_its_forward_hooks=True) or any(
            getattr(hook, "__module__", None) != RECORDER_SOURCE for hook in module._forward_hooks.values()
        )
        self._require(not is_hooked, module, "has hooks or is compiled")
        self.modules.append(module)

    def _require(self, holds: bool, module: nn.Module, fault: str) -> None:
        if not holds:
            name = next((name for name, each in self._model.named_modules() if each is module), "")
            raise NotCovered(f"{name or 'the model'} {fault}")
