"""A decoder as data, which drives both a prefill's patches and a decoding step's launches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .attention import AttentionSpec


class DecoderSpec(NamedTuple):
    """The names of a layer's children, and of theirs. Each norm's own spec gives its style."""

    norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")  # before attention and the MLP
    post_norms: tuple[str, ...] = ()  # after them
    attention: str = "self_attn"
    qkv: AttentionSpec = AttentionSpec(("q_proj", "k_proj", "v_proj"))
    out: str = "o_proj"
    mlp: str = "mlp"
    glu: tuple[str, ...] = ("gate_proj", "up_proj")  # or one whose outputs lie side by side
    activation: str = "act_fn"
    down: str = "down_proj"
    dropouts: tuple[str, ...] = ()  # after attention, and after the MLP
    # From the attention module to the number of keys that a query sees, or None. Absent if no layer slides.
    window: Callable[[Any], int | None] | None = None
    has_layer_types: bool = False  # the config says which layers slide; otherwise all do, or none
    has_rope_by_type: bool = False  # each type of layer has tables of its own
    has_partial_rope: bool = False  # the tables may be narrower than a head
    rope_promotes: bool = True  # wider tables widen q and k
    passes_use_cache: bool = True  # the body does, to its layers
    # Ends of the names of classes.
    body: str = "Model"
    embedding: str = ""  # of one that is no plain `nn.Embedding`
    # Attributes that only some families have.
    has_rope: str = ""  # the attention module's
    softcap: str = ""  # the attention module's
    residual_factor: str = ""  # the layer's, for both branches
    embedding_factor: str = ""  # the body's
    logits_divisor: str = ""  # the config's
    logits_softcap: str = ""  # the config's
    short_context: str = ""  # the config's: a text that outgrows this length gets a new KV cache

    def masked_window(self, config: Any, index: int) -> int | None:
        """Of the mask that the body makes for this layer. SDPA knows no other."""
        slides = not self.has_layer_types or config.layer_types[index] == "sliding_attention"
        return getattr(config, "sliding_window", None) if self.window and slides else None
