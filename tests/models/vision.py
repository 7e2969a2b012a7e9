"""The attention inputs of two layers of the real DINOv2-small: the worst for 8 bits, and a usual one."""

import os

import pytest
import torch

from tools import PROJECT_ROOT, dinov2

LAYERS = (1, 5)
RECORDING = PROJECT_ROOT / ".cache" / "dinov2" / "attention.pt"


def load_attention_inputs(device):
    if not RECORDING.exists():
        try:
            layers = dinov2.attention_inputs()
        except OSError:
            pytest.skip(
                f"needs {dinov2.CHECKPOINT}, or a copy of {RECORDING.name} from a machine that has it"
            )
        RECORDING.parent.mkdir(parents=True, exist_ok=True)
        draft = RECORDING.with_suffix(f".{os.getpid()}")
        torch.save([layers[each] for each in LAYERS], draft)
        draft.replace(RECORDING)
    return torch.load(RECORDING, map_location=device)
