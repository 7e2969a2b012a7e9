import pytest
import torch
from peft import PeftModel
from scripts import figure, run_here
from test_generate_text import byte_tokenizer, save

from tools.random_models import causal_lm

TEXT = "The quick brown fox jumps over the lazy dog. " * 4


@pytest.fixture
def finetune(tmp_path):
    model = causal_lm("tiny", "cpu", torch.float32, initializer_range=0.1)
    (tmp_path / "text.txt").write_text(TEXT)
    arguments = [
        "--model",
        save(tmp_path / "model", model, byte_tokenizer()),
        "--text",
        tmp_path / "text.txt",
    ]
    arguments += ["--output", tmp_path / "lora", "--length", 32, "--steps", 20, "--learning-rate", 0.01]
    return model, lambda *more: run_here("finetune_lora.py", *arguments, *more)


def test_the_saved_lora_lowers_the_stock_models_loss(finetune, tmp_path, device):
    stock, run = finetune
    output = run("--device", device).succeeded()
    assert "modules patched" in output
    assert figure(output, "Step 20") < 0.7 * figure(output, "Step 1")
    tokens = byte_tokenizer()(TEXT[:32], return_tensors="pt").input_ids
    before = stock(tokens, labels=tokens).loss
    assert PeftModel.from_pretrained(stock, tmp_path / "lora")(tokens, labels=tokens).loss < 0.7 * before


def test_bad_input_is_named_and_nothing_is_overwritten(finetune, tmp_path):
    _, run = finetune
    run("--text", tmp_path / "missing").assert_blames("--text", "cannot read")
    run("--length", 1000).assert_blames("--length", "only 180 tokens")
    run("--output", tmp_path / "model").assert_blames("--output", "is not empty")
    run("--output", tmp_path / "text.txt").assert_blames("--output", "cannot make")
