"""Tiny real models, each with a fixed input, behind one interface."""

import copy
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tools.random_models import causal_lm, ltx_pipeline, ltx_transformer, prompt_embeddings


class OurOps(TorchDispatchMode):
    """Counts this package's ops, by name, as the dispatcher sees them."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace.startswith("_ltx_kernels"):
            self.counts[function.__name__.split(".")[0]] += 1
        return function(*args, **(kwargs or {}))


def counted(call):
    with OurOps() as ops, torch.no_grad():
        return call(), ops.counts


def patched_copy(k, model):
    twin = copy.deepcopy(model)
    k.patch(twin, strict=True)
    return twin


def mark_of(module):
    """None unless it is patched."""
    return vars(module).get("_ltx_kernels")


def assert_matches(actual, expected):
    """For fp32 models, where only the order of the sums differs."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


class Ltx:
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2")
    norm = "transformer_blocks.0.attn1.norm_q"
    hookable = (
        "rope",
        "transformer_blocks.0",
        "transformer_blocks.0.attn1",
        "transformer_blocks.0.ff.net.0.proj",
        "transformer_blocks.0.attn2.to_out.1",
        "transformer_blocks.1.attn1.to_k",
        "transformer_blocks.1.ff",
        "transformer_blocks.1.norm1",
        "transformer_blocks.1.norm2",
        "norm_out",
        norm,
    )

    def build(self, device, dtype=torch.float32):
        return ltx_transformer("tiny", device, dtype)

    def run(self, model, device, length=3, per_token=False, **extras):
        generator = torch.Generator().manual_seed(1)
        dtype = model.scale_shift_table.dtype
        tokens = length * 4 * 5

        def new(*shape):
            return torch.randn(shape, generator=generator).bfloat16().to(device, dtype)

        extras.setdefault(
            "encoder_attention_mask", (torch.arange(12) % 3 < torch.tensor([[1], [2]])).to(device)
        )
        return model(
            hidden_states=new(2, tokens, 8),
            encoder_hidden_states=new(2, 12, 32),
            timestep=torch.randint(1000, (2, tokens) if per_token else (2,), generator=generator).to(device),
            num_frames=length,
            height=4,
            width=5,
            rope_interpolation_scale=(0.32, 32, 32),
            **extras,
        )[0]

    def pipeline(self):
        pipe = ltx_pipeline("tiny", "cpu", torch.float32)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def denoise(self, pipe, steps=2, **extras):
        return pipe(
            **prompt_embeddings(pipe, tokens=16),
            height=96,
            width=128,
            num_frames=17,
            num_inference_steps=steps,
            generator=torch.Generator().manual_seed(0),
            output_type="latent",
            **extras,
        ).frames


MIXED_LAYERS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "ministral": {"family": "ministral", **MIXED_LAYERS},
    "smollm3": {"family": "smollm3", "no_rope_layers": [0, 1]},
    "granite": {
        "family": "granite",
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.22,
        "embedding_multiplier": 12.0,
        "logits_scaling": 8.0,
    },
    "phi3": {"family": "phi3"},
    "phi4": {"family": "phi3", "partial_rotary_factor": 0.75},
    "gemma": {"family": "gemma"},
    "gemma2": {
        "family": "gemma2",
        "sliding_window": 5,
        "query_pre_attn_scalar": 24,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3": {"family": "gemma3_text", "query_pre_attn_scalar": 24, **MIXED_LAYERS},
    "olmo2": {"family": "olmo2"},
    "olmo3": {"family": "olmo3", **MIXED_LAYERS},
}


class Llama:
    lora_targets = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
    norm = "model.layers.0.post_attention_layernorm"
    hookable = (
        "model.layers.0",
        "model.layers.0.self_attn",
        "model.layers.0.mlp",
        "model.layers.1.self_attn.v_proj",
        "model.layers.1.mlp.act_fn",
        "model.layers.1.mlp.down_proj",
        norm,
    )

    def __init__(self, family="llama", **config):
        self.family, self.config = family, config

    def build(self, device, dtype=torch.float32):
        return causal_lm("tiny", device, dtype, self.family, initializer_range=0.1, **self.config)

    def prompt(self, device, length=3):
        return torch.randint(256, (2, 7 * length), generator=torch.Generator().manual_seed(1)).to(device)

    def run(self, model, device, length=3, **extras):
        return model(self.prompt(device, length), **extras).logits
