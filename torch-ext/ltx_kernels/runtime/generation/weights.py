"""Reads from a model, anew for each call, all that a step needs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ...dispatch import paths
from ...fused.decode_step import NO_NORM, StepLayer
from ...fused.decoder import DecoderSpec
from ...fused.mlp import activation_of
from ...ops import decode
from ...patching.guards import has_stock_base, is_stock_sdpa
from . import coverage
from .coverage import require
from .reader import Reader
from .rotations import Rotary


def _fingerprint(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_fingerprint, value))
    return (value.data_ptr(), value.shape, value.dtype) if isinstance(value, Tensor) else value


def _number(holder: object, name: str, absent: float = 1) -> float:
    """A factor that the family may not have."""
    number = getattr(holder, name) if name else absent
    require(isinstance(number, (int, float)), f"{name} is not a number")
    return number


def _softcap(holder: object, name: str) -> float:
    """Zero for none."""
    if not name or getattr(holder, name) is None:
        return 0
    require(_number(holder, name) > 0, f"{name} is not positive")
    return _number(holder, name)


class Weights:
    def __init__(self, model: Any) -> None:
        self.reader = read = Reader(model)
        prefix, role = coverage.family_of(model)
        body = read.stock(model, prefix + role, role).model
        is_multimodal = role == coverage.MULTIMODAL
        if is_multimodal:
            body = read.stock(body, prefix + "Model", "MultimodalModel").language_model
        config = body.config
        layers = list(body.layers)[: config.num_hidden_layers]
        require(layers, "the model has no layers")
        self._spec = spec = read.patched(layers[0], DecoderSpec).spec
        read.stock(body, prefix + spec.body, "Model", spec.embedding_factor)
        self._embedding_factor = _number(body, spec.embedding_factor)
        self._logits_divisor = _number(model.config, spec.logits_divisor)
        self._logits_softcap = 0 if is_multimodal else _softcap(model.config, spec.logits_softcap)
        self.short_context = getattr(model.config, spec.short_context, None)
        self._read_embedding(body.embed_tokens, spec.embedding and prefix + spec.embedding)
        width = self.embedding.shape[1]
        require(decode.supports_k(width), f"its kernels do not take a hidden size of {width}")

        layer_types = tuple(sorted(set(config.layer_types))) if spec.has_rope_by_type else ()
        self.rotary = Rotary(
            read.stock(body.rotary_emb, prefix + "RotaryEmbedding", "RotaryEmbedding"), layer_types
        )
        read.modules.append(body.layers)
        read.containers += [config.layer_types] if spec.has_layer_types else []
        self.head_dim = getattr(layers[0], spec.attention).head_dim
        require(
            decode.supports_head_dim(self.head_dim), f"its kernels do not take a head_dim of {self.head_dim}"
        )
        self.rotary_dim, *others = {2 * len(each) for each in self.rotary.frequencies()}
        fits = self.rotary_dim <= self.head_dim if spec.has_partial_rope else self.rotary_dim == self.head_dim
        require(fits and not others, "RoPE's tables do not fit the heads")
        self.layers = tuple(self._layer(index, layer, config) for index, layer in enumerate(layers))
        self.norm, self.head = read.norm(body.norm, width), read.linear(model.lm_head)

    def fingerprint(self) -> object:
        """All of the model that a recorded step has built in. It holds no tensor."""
        parts = (self.embedding, self.layers, self.norm, self.head, self.head_dim, self.rotary_dim)
        return _fingerprint(parts), self.rotary.layer_types, self.embedding.device

    def embed(self, tokens: Tensor, out: Tensor) -> None:
        torch.index_select(self.embedding, 0, tokens.to(out.device), out=out)
        if self._embedding_scale is not None:
            out.mul_(self._embedding_scale.to(out.dtype))
        if self._embedding_factor != 1:
            out.mul_(self._embedding_factor)

    def finish(self, logits: Tensor) -> Tensor:
        """What the model does after its head."""
        if self._logits_softcap:
            logits = (logits / self._logits_softcap).tanh_().mul_(self._logits_softcap)
        return logits if self._logits_divisor == 1 else logits / self._logits_divisor

    def _read_embedding(self, table: Any, class_name: str) -> None:
        read = self.reader
        if class_name:
            read.stock(table, class_name, "ScaledEmbedding")
            read.require(has_stock_base(table, nn.Embedding), table, "has a wrapped forward")
        else:
            read.plain(table, nn.Embedding)
        require(table.max_norm is None, "the embedding has a max_norm")
        coverage.check_device(table.weight)
        require(not paths.is_ruled_out(table), "its kernels FAILED in selftest()")
        read.like = table.weight
        self.embedding = read.alias(table, table.weight)
        self._embedding_scale = table.embed_scale if class_name else None

    def _layer(self, index: int, layer: Any, config: Any) -> StepLayer:
        read, spec, width = self.reader, self._spec, self.embedding.shape[1]
        marks = [read.patched(layer, DecoderSpec)]
        attn, mlp = getattr(layer, spec.attention), getattr(layer, spec.mlp)
        marks += [read.patched(attn, DecoderSpec), read.patched(mlp, DecoderSpec)]
        require(all(mark.spec is spec for mark in marks), "a layer has parts of another family")
        facts = marks[1].facts
        is_eager = facts.is_only_eager(facts.function(attn))
        is_known = is_eager or facts.is_sdpa(facts.function(attn))
        require(is_known, f"the attention implementation is {attn.config._attn_implementation}")
        require(is_stock_sdpa(), "scaled_dot_product_attention is replaced")
        require(coverage.is_causal(config), "attention is not causal")
        require(attn.layer_idx == index, "the layers are out of their order")
        require(not (attn.training and attn.attention_dropout), "attention has dropout")
        require(not (layer.training and layer.gradient_checkpointing), "gradient checkpointing is on")
        window = spec.window and spec.window(attn)
        require(window == spec.masked_window(config, index), "a layer's window is not its config's")
        for dropout in (getattr(layer, name) for name in spec.dropouts):
            read.require(not (read.plain(dropout, nn.Dropout).training and dropout.p), dropout, "is active")
        function = getattr(mlp, spec.activation)
        activation = activation_of(read.plain(function, type(function)))
        read.require(activation is not None, function, "is an unknown activation")

        qkv = read.projections(attn, spec.qkv.projections, spec.qkv.widths and spec.qkv.widths(attn))
        head_norms = tuple(
            read.norm(getattr(attn, name), len(linear.weight) if spec.qkv.norms_span_heads else attn.head_dim)
            for name, linear in zip(spec.qkv.norms, qkv)
        )
        require(len({each[1:] for each in head_norms}) < 2, "the norms of q and k differ in eps")
        glu = read.projections(mlp, spec.glu, None)
        require(len(glu[0].weight) % 8 == 0, "the MLP's width is no multiple of 8")
        norms, post_norms = [
            tuple(read.norm(getattr(layer, name), width) for name in names) or (NO_NORM, NO_NORM)
            for names in (spec.norms, spec.post_norms)
        ]
        rope = self.rotary.layer_types.index(config.layer_types[index]) if spec.has_rope_by_type else 0
        return StepLayer(
            norms,
            post_norms,
            qkv,
            head_norms or (NO_NORM, NO_NORM),
            rope if not spec.has_rope or getattr(attn, spec.has_rope) else None,
            attn.scaling,
            _softcap(attn, spec.softcap) if is_eager else 0,  # sdpa has none
            window or 0,
            read.linear(getattr(attn, spec.out)),
            glu,
            activation or 0,
            read.linear(getattr(mlp, spec.down)),
            _number(layer, spec.residual_factor),
        )
