import re

import pytest
from scripts import run

from examples.checkpoints import CheckpointError, find_checkpoint
from examples.language_model import DEFAULT_MODEL


def assert_compares_both_models(output, device):
    assert re.search(r"LlamaDecoderLayer +\d+ +patched", output)
    assert re.search(r"LTXVideoTransformerBlock +\d+ +patched", output)
    assert re.search(r"LTX-Video .* random weights", output)
    for what in ("logits", "latents"):
        stock, patched = map(float, re.search(rf"{what} against fp32 +(\S+) +(\S+)", output).groups())
        assert 0 < stock < 0.1
        assert 0 < patched <= 1.25 * stock
        assert f"The {what} match" in output
    speed_ups = re.findall(r"[\d.]+ m?s +[\d.]+ m?s( +[\d.]+x)?$", output, re.MULTILINE)
    assert list(map(bool, speed_ups)) == ([True] * 3 if device == "cuda" else [])
    assert bool(re.search(r"patched +speed-up|Times are", output)) == (device == "cuda")
    assert ("the PyTorch reference ran" in output) == (device == "cpu")


def test_without_the_hub_it_says_so_and_uses_random_weights(tmp_path, device):
    arguments = ("--quick", "--device", device)
    output = run("demo.py", *arguments, cwd=tmp_path, HF_HUB_OFFLINE=1, HF_HUB_CACHE=tmp_path).succeeded()
    assert "no access to the Hub" in " ".join(output.split())
    assert "Llama tiny with random weights" in output
    assert_compares_both_models(output, device)


@pytest.mark.slow
def test_the_real_model_answers(tmp_path, device):
    try:
        find_checkpoint(DEFAULT_MODEL, "config.json")
    except CheckpointError as error:
        pytest.skip(error.problem)
    output = run("demo.py", "--device", device, cwd=tmp_path).succeeded()
    for label in ("Stock", "Patched"):
        assert re.search(rf"^{label} .*graphics", output, re.MULTILINE | re.IGNORECASE)
    assert_compares_both_models(output, device)
