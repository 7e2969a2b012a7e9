import re

import pytest
import torch
from scripts import figure, run, run_here
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tools.local import REPO_ID, use_local_build
from tools.random_models import causal_lm

SCRIPT = "generate_text.py"
TINY = ("--random-weights", "tiny", "--max-new-tokens", 12, "--dtype", "float32")


def reply(output):
    return re.search(r"^> .*?\n\n(.*?)\n\n(Reply 2|Tokens)", output, re.MULTILINE | re.DOTALL)[1]


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def save(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def test_patched_and_stock_write_the_same_text(tmp_path, device):
    patched = run(SCRIPT, *TINY, "--device", device, "--batch-size", 3, cwd=tmp_path).succeeded()
    stock = run_here(SCRIPT, *TINY, "--device", device, "--no-optimized-kernels").succeeded()

    assert "random weights" in patched
    assert "modules patched" in patched
    assert "modules patched" not in stock
    assert len(reply(patched).split()) == 12
    assert reply(patched) == reply(stock)
    assert "36 out, in a batch of 3" in patched
    assert min(figure(patched, label) for label in ("Time", "Speed")) > 0
    assert f"GiB {'of RAM' if device == 'cpu' else 'allocated'}" in patched


def test_sampling_follows_the_seed_and_prints_every_reply():
    arguments = (*TINY, "--temperature", 1, "--batch-size", 2)
    first, again, other = (run_here(SCRIPT, *arguments, "--seed", seed).succeeded() for seed in (1, 1, 2))
    assert reply(first) == reply(again) != reply(other)
    assert "Reply 2:" in first


@pytest.mark.parametrize("template", [None, "[{{ messages[0].content }}]"])
def test_a_checkpoint_streams_what_transformers_generates(template, tmp_path):
    model, tokenizer = causal_lm("tiny", "cpu", torch.float32), byte_tokenizer()
    tokenizer.chat_template = template
    prompt = tokenizer("[Hello]" if template else "Hello", return_tensors="pt").input_ids
    expected = model.generate(prompt, max_new_tokens=40)[0, prompt.shape[1] :].tolist()
    arguments = ("--model", save(tmp_path, model, tokenizer), "--prompt", "Hello", "--max-new-tokens", 40)
    output = run_here(SCRIPT, *arguments, "--device", "cpu").succeeded()
    assert reply(output) == tokenizer.decode(expected)

    model.generation_config.eos_token_id = expected[5]
    save(tmp_path, model)
    output = run_here(SCRIPT, *arguments, "--device", "cpu").succeeded()
    assert f"{prompt.shape[1]} in, {expected.index(expected[5]) + 1} out" in output


def test_the_kernels_can_come_from_another_repo(monkeypatch):
    monkeypatch.setenv("LOCAL_KERNELS", f"someone/{REPO_ID.partition('/')[2]}={use_local_build()}")
    monkeypatch.setenv("LTX_KERNELS_BUILD", "missing")
    output = run_here(SCRIPT, *TINY, "--kernels-repo", f"someone/{REPO_ID.partition('/')[2]}").succeeded()
    assert "from someone/" in output
    assert "modules patched" in output


def test_only_the_optimized_kernels_need_a_build(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_KERNELS", f"{REPO_ID}={tmp_path}")
    run_here(SCRIPT, *TINY).assert_blames("--kernels-repo", "run `make build`")
    run_here(SCRIPT, *TINY, "--no-optimized-kernels").succeeded()


@pytest.mark.parametrize(
    ("argument", "value", "words"),
    [
        ("--prompt", " ", "must not be empty"),
        ("--prompt", "long " * 2000, "context of 8192"),
        ("--max-new-tokens", 9000, "context of 8192"),
        ("--max-new-tokens", 0, "at least 1"),
        ("--temperature", -1, "at least 0"),
        ("--seed", 2**64, "must be from 0 to"),
        ("--model", "a/checkpoint", "not allowed with argument --random-weights"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_named(argument, value, words):
    run_here(SCRIPT, *TINY, argument, value).assert_blames(argument, words)


def test_a_checkpoint_without_weights_is_named(tmp_path):
    save(tmp_path, causal_lm("tiny", "cpu", torch.float32).config, byte_tokenizer())
    run_here(SCRIPT, "--model", tmp_path).assert_blames("--model", "model.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["--use-optimized-kernels", "--no-optimized-kernels"])
def test_compile_writes_the_same_text(kernels, tmp_path, device):
    arguments = (*TINY, "--device", device, kernels)
    result = run(SCRIPT, *arguments, "--compile", cwd=tmp_path, TORCH_LOGS="graph_code,recompiles")
    assert reply(result.succeeded()) == reply(run_here(SCRIPT, *arguments).succeeded())
    assert "TRACED GRAPH" in result.stderr
    assert "Recompiling" not in result.stderr
