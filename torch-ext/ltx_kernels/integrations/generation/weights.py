"""Reads from a model, anew for each call, all that a step needs."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from ...ops import paths
from ...reference.decode import is_depth, is_head_size
from .. import llama
from ..forwards import Patch
from ..norms import TransformersRMSNorm
from ..plain import are_alike, has_other_hooks, has_stock_code, is_stock_sdpa, patch_behind_hooks
from . import coverage
from .coverage import NotCovered, require

# The first call that asks for hidden states leaves hooks from here behind. They are idle in other calls.
RECORDER_SOURCE = "transformers.utils.output_capturing"
VECTOR_BYTES = 16


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor | None
    eps: float


class Layer(NamedTuple):
    input_norm: Norm
    q: Linear
    k: Linear
    v: Linear
    q_norm: Norm
    k_norm: Norm
    scale: float
    window: int  # 0 for none
    out: Linear
    mlp_norm: Norm
    gate: Linear
    up: Linear
    down: Linear


def _fingerprint(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_fingerprint, value))
    return (value.data_ptr(), value.shape) if isinstance(value, Tensor) else value


class Weights:
    """Aliases of the parameters: they follow changes in place, and keep the memory of replaced ones."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.modules: list[nn.Module] = []  # all that the stock step would call
        self.parameters: list[Tensor] = []
        self._stock(model, "ForCausalLM")
        body = self._stock(model.model, "Model")
        self.rotary = self._stock(body.rotary_emb, "RotaryEmbedding")
        table = self._plain(body.embed_tokens, nn.Embedding)
        require(table.max_norm is None, "the embedding has a max_norm")
        coverage.check_device(table.weight)
        require(not paths.is_ruled_out(table), "its kernels FAILED in selftest()")
        self.embedding = table.weight
        self.embedding = self._alias(table, table.weight)
        width = self.embedding.shape[1]
        require(is_depth(width), f"its kernels do not take a hidden size of {width}")

        self.modules.append(body.layers)
        layers = list(body.layers)[: body.config.num_hidden_layers]
        require(layers, "the model has no layers")
        self.layers = tuple(self._layer(index, layer, body.config) for index, layer in enumerate(layers))
        self.head_size = layers[0].self_attn.head_dim
        require(is_head_size(self.head_size), f"its kernels do not take a head size of {self.head_size}")
        self.norm = self._norm(body.norm, width)
        self.head = self._linear(model.lm_head)

    def fingerprint(self) -> object:
        """All of the model that a recorded step has built in. It holds no tensor."""
        parts = (self.embedding, self.layers, self.norm, self.head, self.head_size)
        return _fingerprint(parts), self.embedding.dtype, self.embedding.device

    def _layer(self, index: int, layer: Any, config: Any) -> Layer:
        self._patched(layer, llama.DecoderLayer)
        attn, mlp = layer.self_attn, layer.mlp
        patch = self._patched(attn, llama.Attention)
        self._plain(mlp.act_fn, self._patched(mlp, llama.Mlp).facts.silu_class)
        implementation = attn.config._attn_implementation
        require(
            patch.facts.source.ALL_ATTENTION_FUNCTIONS.get_interface(implementation, None)
            is patch.facts.sdpa,
            f"the attention implementation is {implementation}",
        )
        require(is_stock_sdpa(), "scaled_dot_product_attention is replaced")
        require(getattr(config, "is_causal", True), "attention is not causal")
        require(attn.layer_idx == index, "the layers are out of their order")
        require(not (attn.training and attn.attention_dropout), "attention has dropout")
        require(not (layer.training and layer.gradient_checkpointing), "gradient checkpointing is on")

        q_norm = k_norm = Norm(None, 0.0)
        if isinstance(patch, llama.Qwen3Attention):
            q_norm, k_norm = (self._norm(each, attn.head_dim) for each in (attn.q_norm, attn.k_norm))
            require(q_norm.eps == k_norm.eps, "the norms of q and k differ in eps")
        # sdpa gets its window through the mask, and the model makes that from its config.
        slides = isinstance(patch, llama.MistralAttention) or (
            isinstance(patch, llama.Qwen2Attention) and config.layer_types[index] == "sliding_attention"
        )
        window = (config.sliding_window or 0) if slides else 0
        input_norm, mlp_norm = (
            self._norm(each, self.embedding.shape[1])
            for each in (layer.input_layernorm, layer.post_attention_layernorm)
        )
        q, k, v, out = map(self._linear, (attn.q_proj, attn.k_proj, attn.v_proj, attn.o_proj))
        gate, up, down = map(self._linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        require(len(gate.weight) % 8 == 0, "the MLP's width is no multiple of 8")
        return Layer(input_norm, q, k, v, q_norm, k_norm, attn.scaling, window, out, mlp_norm, gate, up, down)

    def _linear(self, module: Any) -> Linear:
        bias = self._plain(module, nn.Linear).bias
        return Linear(self._alias(module, module.weight), None if bias is None else self._alias(module, bias))

    def _norm(self, module: Any, width: int) -> Norm:
        self._patched(module, TransformersRMSNorm)
        weight = self._alias(module, module.weight)
        self._require(weight.shape == (width,), module, "has a weight of another shape")
        return Norm(weight, module.variance_epsilon)

    def _alias(self, module: nn.Module, parameter: Tensor) -> Tensor:
        self._require(
            are_alike(self.embedding, parameter), module, "has another dtype, device or tensor type"
        )
        is_aligned = parameter.is_cpu or parameter.data_ptr() % VECTOR_BYTES == 0
        self._require(parameter.is_contiguous() and is_aligned, module, "is strided or misaligned")
        self.parameters.append(parameter)
        return parameter.detach()

    def _stock(self, module: nn.Module, ending: str) -> Any:
        self._visit(module)
        coverage.check_forward(module, ending)
        self._require(
            coverage.has_unwrapped_forward(module, self._model.dtype), module, "has a wrapped forward"
        )
        return module

    def _plain(self, module: nn.Module, cls: type) -> Any:
        self._visit(module)
        self._require(type(module) is cls, module, "is adapted, quantised or replaced")
        self._require(has_stock_code(module), module, "has a wrapped forward")
        return module

    def _patched(self, module: nn.Module, kind: type[Patch]) -> Any:
        self._visit(module)
        patch = patch_behind_hooks(module, kind)
        self._require(patch is not None, module, "is wrapped or not patched")
        return patch

    def _visit(self, module: nn.Module) -> None:
        is_hooked = has_other_hooks(module) or any(
            getattr(hook, "__module__", None) != RECORDER_SOURCE for hook in module._forward_hooks.values()
        )
        self._require(not is_hooked, module, "has hooks or is compiled")
        self.modules.append(module)

    def _require(self, holds: bool, module: nn.Module, fault: str) -> None:
        if not holds:
            name = next((name for name, each in self._model.named_modules() if each is module), "")
            raise NotCovered(f"{name or 'the model'} {fault}")
