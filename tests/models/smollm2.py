"""Two middle layers of the real SmolLM2 and their recorded input, outlier channels and all."""

import os

import pytest
import torch
from transformers import AutoModel, AutoTokenizer, LlamaConfig, LlamaForCausalLM, LlamaModel

from tools import PROJECT_ROOT

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIRST_LAYER = 14
SLICE = PROJECT_ROOT / ".cache" / "smollm2" / "slice.pt"
CONFIG = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "rms_norm_eps")
TEXT = (
    "A lighthouse keeper climbs 212 steps each evening to trim the lamp. Storms come from the west in "
    "November, and the supply boat is often a week late. Write her diary for the night the lens cracked. "
) * 4


@torch.no_grad()
def record():
    try:
        model = AutoModel.from_pretrained(CHECKPOINT, dtype=torch.float32)
        tokens = AutoTokenizer.from_pretrained(CHECKPOINT)(TEXT, return_tensors="pt").input_ids
    except OSError:
        pytest.skip(f"needs {CHECKPOINT}, or a copy of {SLICE.name} from a machine that can download it")
    recording = {
        "config": {name: getattr(model.config, name) for name in (*CONFIG, "rope_parameters")},
        "input": model(tokens, output_hidden_states=True).hidden_states[FIRST_LAYER].bfloat16(),
        "layers": [layer.bfloat16().state_dict() for layer in model.layers[FIRST_LAYER : FIRST_LAYER + 2]],
    }
    SLICE.parent.mkdir(parents=True, exist_ok=True)
    draft = SLICE.with_suffix(f".{os.getpid()}")
    torch.save(recording, draft)
    draft.replace(SLICE)


def load_slice(device):
    if not SLICE.exists():
        record()
    recording = torch.load(SLICE)
    model = LlamaModel(LlamaConfig(**recording["config"], num_hidden_layers=2, vocab_size=8))
    for layer, weights in zip(model.layers, recording["layers"], strict=True):
        layer.load_state_dict(weights)
    return model.to(device).eval(), recording["input"].to(device)


def language_model_of_slice(device, dtype):
    """Token i stands for the layers' recorded input i. The head is random."""
    body, hidden_states = load_slice(device)
    body.config.update({"vocab_size": hidden_states.shape[1], "eos_token_id": None})
    model = LlamaForCausalLM(body.config).to(device).eval()
    model.model.layers = body.layers
    model.model.embed_tokens.weight.data = hidden_states[0].float()
    for parameter in model.parameters():  # the rotary frequencies stay fp32, as from_pretrained leaves them
        parameter.data = parameter.data.to(dtype)
    return model
