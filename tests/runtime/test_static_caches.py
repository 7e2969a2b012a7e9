"""A generation config that asks for a static KV cache stays on the fast path."""

import pytest
import torch
from transformers import StaticCache

from tests.runtime.generating import Twins, cache_name, generate, kept_step, left_padding, prompt_of

STATIC = {"cache_implementation": "static", "disable_compile": True}
SLIDING = {"family": "mistral", "sliding_window": 5}


@pytest.mark.parametrize("config", [{}, SLIDING], ids=["llama", "mistral"])
@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 4}], ids=["whole", "chunks"])
def test_the_graph_is_kept_for_the_next_call(k, graph_device, config, options):
    twins, prompt = Twins(k, graph_device, **config), prompt_of(graph_device)
    steps = []
    for _ in range(2):
        twins.check(prompt, attention_mask=left_padding(prompt), **STATIC, **options)
        twins.assert_fast()
        steps.append(kept_step(twins.ours))
    assert steps[0] is steps[1] is not None


def test_a_checkpoints_own_config_compiles_nothing_and_stays_as_it_is(k, device, monkeypatch):
    twins = Twins(k, device)
    twins.ours.generation_config.cache_implementation = "static"
    monkeypatch.setattr(torch, "compile", None)
    twins.check()
    twins.assert_fast()
    assert twins.ours.generation_config.cache_implementation == "static"


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 4}], ids=["whole", "chunks"])
def test_the_cache_that_comes_back_is_static_and_can_be_continued(k, graph_device, options):
    twins, outputs = Twins(k, graph_device), {}

    def start(model):
        result = generate(model, return_dict_in_generate=True, max_cache_len=40, **STATIC, **options)
        outputs[model] = result[0]
        return result

    twins.compare(start)
    twins.assert_fast()
    name = cache_name(twins.ours)
    caches = [outputs[model][name] for model in twins.models]
    assert type(caches[0]) is StaticCache
    assert caches[0].get_seq_length() == caches[1].get_seq_length()
    for layers in zip(*(each.layers for each in caches), strict=True):
        twins.assert_accurate(*(torch.stack([each.keys, each.values]) for each in layers))
    twins.compare(
        lambda model: generate(
            model, outputs[model].sequences, disable_compile=True, **{name: outputs[model][name]}
        )
    )


@pytest.mark.parametrize(
    ("reason", "config", "batch"),
    [("a static sliding cache is returned", SLIDING, 2), ("the batch is 257", {}, 257)],
)
def test_the_ordinary_path_gets_the_static_cache(k, device, reason, config, batch):
    twins = Twins(k, device, **config)
    ours, _ = twins.check(prompt_of(device, batch), return_dict_in_generate=True, **STATIC)
    twins.assert_ordinary(reason)
    assert type(ours[cache_name(twins.ours)]) is StaticCache


@pytest.mark.parametrize(
    "config", [{"sliding_window": 5}, {**SLIDING, "sliding_window": 1}], ids=["stray", "one"]
)
def test_a_window_that_a_dynamic_cache_would_treat_otherwise(k, config):
    """Llama's mask ignores a `sliding_window` in its config, but its caches do not."""
    twins = Twins(k, "cpu", **config)
    twins.check(prefill_chunk_size=4, **STATIC)
    twins.assert_ordinary("the cache's window is not the model's")
