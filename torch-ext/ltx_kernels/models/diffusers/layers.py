"""The layers that diffusers' transformer blocks have in common: norms, MLPs and timestep embeddings."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...fused import Activation, NormSpec, activate, call, geglu, linear, norm, norm_modulate, per_sample
from ...fused.sinusoids import timestep_embedding
from ...patching.patch import RUN_STOCK, Patch, patch

RMS_NORM = Patch(norm, "one pass", "weight bias eps", ("hidden_states",), spec=NormSpec(has_bias=True))
TORCH_RMS_NORM = Patch(
    norm, "one pass", "weight eps normalized_shape", ("x",), spec=NormSpec(is_pytorchs=True)
)
TORCH_LAYER_NORM = Patch(
    norm,
    "one pass",
    "weight bias eps normalized_shape",
    ("input",),
    spec=NormSpec(has_bias=True, centered=True, is_pytorchs=True),
)
FP32_LAYER_NORM = Patch(
    norm,
    "one pass",
    "weight bias eps normalized_shape",
    ("inputs",),
    spec=NormSpec(has_bias=True, centered=True, is_pytorchs=True, in_fp32=True),
)


def _modulate(self: Any, x: Activation, embedding: Tensor | None, count: int) -> tuple[Any, ...]:
    """Of the `count` vectors made from the embedding, two modulate x's norm and the rest are returned."""
    shift, scale, *others = self.linear(self.silu(embedding)).chunk(count, dim=1)
    return norm_modulate(self.norm, x, *per_sample(scale, shift)), *others


@patch("norm + modulation", "silu linear norm")
def ada_norm_zero_single(self: Any, x: Activation, emb: Tensor | None = None) -> tuple[Any, ...]:
    return _modulate(self, x, emb, 3)


@patch("norm + modulation", "emb silu linear norm")
def ada_norm_zero(
    self: Any,
    x: Activation,
    timestep: Any = None,
    class_labels: Any = None,
    hidden_dtype: Any = None,
    emb: Any = None,
) -> tuple[Any, ...]:
    if self.emb is not None:
        emb = self.emb(timestep, class_labels, hidden_dtype=hidden_dtype)
    return _modulate(self, x, emb, 6)


@patch("norm + modulation", "silu linear norm")
def ada_norm_continuous(self: Any, x: Tensor, conditioning_embedding: Tensor) -> Activation:
    scale, shift = self.linear(self.silu(conditioning_embedding).to(x.dtype)).chunk(2, dim=1)
    return norm_modulate(self.norm, x, *per_sample(scale, shift))


@patch("linear + GELU", "proj", linears="proj")
def project_and_gelu(self: Any, hidden_states: Activation) -> Activation:
    return activate(
        "gelu_tanh" if self.approximate == "tanh" else "gelu", linear(self, self.proj, hidden_states)
    )


@patch("linear + GEGLU", "proj", linears="proj")
def project_and_geglu(self: Any, hidden_states: Activation, *args: Any, **kwargs: Any) -> Tensor | None:
    return RUN_STOCK if args or kwargs else geglu(self, self.proj, hidden_states)


@patch("linear + gate + residual", "net", linears="net.2")
def feed_forward(self: Any, hidden_states: Activation, *args: Any, **kwargs: Any) -> Activation | None:
    if args or kwargs:
        return RUN_STOCK
    for index, layer in enumerate(self.net):
        hidden_states = linear(self, layer, hidden_states) if index == 2 else call(layer, hidden_states)
    return hidden_states


@patch("one launch", "num_channels flip_sin_to_cos downscale_freq_shift scale")
def sinusoids(self: Any, timesteps: Tensor) -> Tensor | None:
    options = self.downscale_freq_shift, self.scale, bool(self.flip_sin_to_cos)
    return timestep_embedding(timesteps, self.num_channels, 10_000, *options)


TIMESTEPS = {"diffusers.models.embeddings.Timesteps": sinusoids}
LAYERS = {
    **TIMESTEPS,
    "torch.nn.modules.normalization.RMSNorm": TORCH_RMS_NORM,
    "torch.nn.modules.normalization.LayerNorm": TORCH_LAYER_NORM,
    "diffusers.models.normalization.RMSNorm": RMS_NORM,
    "diffusers.models.attention.FeedForward": feed_forward,
    "diffusers.models.activations.GELU": project_and_gelu,
    "diffusers.models.activations.GEGLU": project_and_geglu,
    "diffusers.models.normalization.AdaLayerNormZero": ada_norm_zero,
    "diffusers.models.normalization.AdaLayerNormZeroSingle": ada_norm_zero_single,
}
FINAL_NORM = {"diffusers.models.normalization.AdaLayerNormContinuous": ada_norm_continuous}
