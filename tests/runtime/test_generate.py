"""On the fast path, generate() means what it means on the stock model."""

import copy
import inspect

import pytest
import torch
from peft import LoraConfig
from transformers import DynamicCache, GenerationConfig

from tests.gpu_checks import gpu_half, require_tensor_cores
from tests.models.smollm2 import language_model_of_slice
from tests.models.subjects import DECODERS, counted
from tests.runtime.generating import STEPS, Twins, cache_name, generate, kept_step, left_padding, prompt_of
from tools.random_models import causal_lm

CONFIGS = {
    "llama": {},
    "llama-biased-tied": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"family": "mistral", "sliding_window": 5},
    "mistral-wide": {"family": "mistral", "sliding_window": 14, "head_dim": 64},
    "qwen2": {"family": "qwen2", "use_sliding_window": True, "max_window_layers": 1, "sliding_window": 5},
    "qwen3": {"family": "qwen3", "head_dim": 32},
    **DECODERS,
}
each_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
# The prompt has 11 tokens, so those that change with the length do so during the call.
ORIGINAL = {"original_max_position_embeddings": 14}
ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "yarn": {"factor": 4.0, **ORIGINAL},
    "longrope": {"factor": 4.0, "short_factor": [1.5] * 8, "long_factor": [6.0] * 8, **ORIGINAL},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "proportional": {"partial_rotary_factor": 0.5},
}


@each_config
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_step_is_as_close_to_fp32_as_stock(k, device, config, dtype):
    require_tensor_cores(device, dtype)
    twins, prompt = Twins(k, device, dtype=dtype, **config), prompt_of(device, batch=4)
    twins.check(prompt, attention_mask=left_padding(prompt))
    twins.assert_fast()


@each_config
@pytest.mark.parametrize("padded", [False, True])
def test_the_cache_grows_with_the_text(k, graph_device, small_buffers, config, padded):
    twins, prompt = Twins(k, graph_device, **config), prompt_of(graph_device)
    twins.check(prompt, max_new_tokens=61, **({"attention_mask": left_padding(prompt)} if padded else {}))
    twins.assert_fast(60)
    capacity = kept_step(twins.ours).plan.capacity
    assert capacity == (32 if config.get("family") == "mistral" else 80)  # a window bounds it


@pytest.mark.parametrize("batch", [1, 9, 16, 17, 256])
def test_batches(k, graph_device, batch):
    twins, prompt = Twins(k, graph_device), prompt_of(graph_device, batch)
    twins.check(prompt, attention_mask=left_padding(prompt))
    twins.assert_fast()


def test_a_layer_is_seven_launches(k, device):
    twins = Twins(k, device)
    prefill = counted(lambda: generate(twins.ours, max_new_tokens=1))[1]
    steps = counted(lambda: generate(twins.ours, max_new_tokens=4))[1] - prefill
    assert steps == {"decode_qkv": 6, "attention": 6, "decode_glu": 6, "decode_linear": 15, "rmsnorm": 15}


@pytest.mark.parametrize("kind", ROPES)
def test_rope_scaling(k, graph_device, kind):
    parameters = {"rope_type": kind, "rope_theta": 100.0, **ROPES[kind]}
    limit = 14 if kind == "dynamic" else 56
    twins = Twins(k, graph_device, rope_parameters=parameters, max_position_embeddings=limit)
    for length in (11, 16, 4):  # "dynamic" remembers the longest text until a short one resets it
        prompt = prompt_of(graph_device, length=length)
        twins.check(prompt, attention_mask=left_padding(prompt))
        twins.assert_fast()
        assert torch.equal(twins.ours.model.rotary_emb.inv_freq, twins.stock.model.rotary_emb.inv_freq)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 3.0, "top_k": 40, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 3},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
        {"prefill_chunk_size": 4},
        {"attention_mask": None},
        {"generation_config": GenerationConfig(do_sample=True)},
    ],
    ids="-".join,
)
def test_options(k, graph_device, options):
    twins = Twins(k, graph_device)
    twins.check(**options)
    twins.assert_fast()


def test_the_random_state_ends_where_the_stock_one_does(k, graph_device):
    twins = Twins(k, graph_device)
    draws = []
    for model in (twins.ours, twins.stock):
        generate(model, do_sample=True)
        draws.append(torch.rand(4, device=graph_device))
    assert torch.equal(*draws)


def test_greedy_text_and_a_processor_that_calls_the_model(k):
    twins, prompt = Twins(k, "cpu"), prompt_of("cpu", batch=1)
    for options in ({}, {"guidance_scale": 1.5}):
        ours, stock = (
            model.generate(prompt, max_new_tokens=STEPS + 1, **options) for model in twins.models[:2]
        )
        assert torch.equal(ours, stock)
        twins.assert_fast()


def test_positions_and_embeddings_of_the_callers(k, graph_device):
    twins, prompt = Twins(k, graph_device), prompt_of(graph_device)
    twins.check(prompt, position_ids=3 * torch.arange(11, device=graph_device)[None])
    twins.assert_fast()
    twins.compare(
        lambda model: generate(model, prompt, inputs_embeds=model.model.embed_tokens(prompt.flip(1)))
    )
    twins.assert_fast()


def test_scores_and_logits_are_not_overwritten(k, graph_device):
    twins = Twins(k, graph_device)
    flags = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    ours, stock = twins.check(**flags)
    assert type(ours) is type(stock)
    assert torch.equal(torch.stack(ours.scores), torch.stack(stock.scores))
    assert torch.equal(torch.stack(ours.logits), generate(twins.ours)[1])
    twins.assert_fast()


def test_stopping_and_streaming_happen_in_the_stock_order(k, graph_device):
    twins = Twins(k, graph_device)
    end = generate(twins.stock)[0][0, 13].item()
    events = {model: [] for model in twins.models}

    def run(model):
        class Streamer:
            def put(self, tokens):
                events[model].append(tokens.tolist())

            def end(self):
                events[model].append("end")

        def long_enough(input_ids, scores):
            events[model].append("check")
            return torch.full((2,), input_ids.shape[1] == 17, device=graph_device)

        return generate(model, eos_token_id=end, streamer=Streamer(), stopping_criteria=[long_enough])

    ours, _ = twins.compare(run)
    assert ours[0, 14:].tolist() == [0, 0, 0]
    assert events[twins.ours] == events[twins.stock]
    twins.assert_fast(5)


@each_config
def test_a_returned_cache_continues_the_conversation(k, graph_device, config):
    twins, prompt = Twins(k, graph_device, **config), prompt_of(graph_device)
    name = cache_name(twins.stock)

    def converse(model):
        generate(model, prompt, attention_mask=left_padding(prompt))  # leaves its buffers for the next call
        first, _ = generate(model, prompt, attention_mask=left_padding(prompt), return_dict_in_generate=True)
        generate(model, prompt.flip(0), attention_mask=left_padding(prompt))
        text = torch.cat([first.sequences, prompt[:, :3]], dim=1)
        mask = torch.nn.functional.pad(left_padding(prompt), (0, STEPS + 4), value=1)
        return generate(model, text, attention_mask=mask, return_dict_in_generate=True, **{name: first[name]})

    ours, stock = (output[name] for output in twins.compare(converse))
    twins.assert_fast()
    assert type(ours) is DynamicCache
    for mine, theirs in zip(ours.layers, stock.layers, strict=True):
        assert (type(mine), vars(mine).keys()) == (type(theirs), vars(theirs).keys())
        assert (mine.get_seq_length(), mine.keys.shape) == (theirs.get_seq_length(), theirs.keys.shape)


@pytest.mark.parametrize("config", [CONFIGS["llama"], CONFIGS["mistral"]], ids=["llama", "mistral"])
def test_a_cache_passed_in_is_current_at_every_step_and_stays_valid(k, graph_device, config):
    twins = Twins(k, graph_device, **config)
    caches, lengths = {model: DynamicCache() for model in twins.models}, []

    def run(model):
        def look(input_ids, scores):
            lengths.append(caches[model].get_seq_length() - input_ids.shape[1])
            return scores

        return generate(model, processors=[look], **{cache_name(model): caches[model]})

    twins.compare(run)
    twins.assert_fast()
    assert set(lengths) == {0}
    before = copy.deepcopy(caches[twins.ours])
    generate(twins.ours, prompt_of(graph_device).flip(1))
    assert torch.equal(caches[twins.ours].layers[1].values, before.layers[1].values)
    twins.assert_accurate(*(cache.layers[1].keys.float() for cache in caches.values()))


def test_the_signature_is_the_stock_one(k):
    twins = Twins(k, "cpu")
    assert inspect.signature(twins.ours.generate) == inspect.signature(twins.stock.generate)
    with pytest.raises(ValueError, match="max_new_tokenz"):
        twins.ours.generate(prompt_of("cpu"), max_new_tokenz=3)


def test_a_step_that_was_started_for_nothing_leaves_no_trace(k, graph_device, monkeypatch):
    twins, graphs, replays = Twins(k, graph_device), k.runtime.graphs, []
    replay = graphs.Graph.replay
    monkeypatch.setattr(graphs.Graph, "replay", lambda graph: replays.append(1) or replay(graph))

    def ends(input_ids, scores, **_):
        return torch.full_like(input_ids[:, 0], input_ids.shape[1] == 17, dtype=torch.bool)

    ours, stock = twins.check(stopping_criteria=[ends], return_dict_in_generate=True)
    assert len(replays) == twins.latest.replayed_steps + 1
    name = cache_name(twins.stock)
    assert ours[name].layers[0].keys.shape == stock[name].layers[0].keys.shape
    twins.check(stopping_criteria=[ends])
    replays.clear()
    twins.check()  # on the graph that was kept, up to max_new_tokens
    assert len(replays) == twins.latest.replayed_steps == STEPS


@pytest.mark.parametrize(
    ("dtype", "form"),
    [
        (torch.float16, "plain"),
        *((torch.bfloat16, each) for each in ("plain", "lora", "batch of 40", "int8")),
    ],
    ids=str,
)
def test_real_smollm2_layers(k, device, dtype, form):
    """Token i stands for the layers' recorded input i, and the model is made to write them in order."""
    require_tensor_cores(device, dtype)
    model, batch = language_model_of_slice(device, dtype), 40 if form == "batch of 40" else 1
    if form == "lora":
        model.add_adapter(LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))

    def in_order(input_ids, scores):
        return scores.scatter(1, (input_ids[:, -1:] + 1) % scores.shape[1], 1e4)

    twins, steps = Twins(k, device, model.eval()), 40 if batch == 1 else 8
    if form == "int8":
        twins.quantize("Int8WeightOnlyConfig")
    prompt = torch.arange(4, device=device) + torch.arange(batch, device=device)[:, None]
    twins.check(prompt % model.config.vocab_size, [in_order], max_new_tokens=steps + 1)
    twins.assert_fast(steps)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "family", "batch"),
    [("8b", "llama", 1), ("8b", "qwen3", 8), ("1b", "qwen2", 16), ("1b", "llama", 40)],
)
def test_true_widths(k, size, family, batch):
    model = causal_lm(size, "cuda", gpu_half(), family, num_hidden_layers=2, vocab_size=1000)
    twins, prompt = Twins(k, "cuda", model), prompt_of("cuda", batch, 500)
    twins.check(prompt, **({"attention_mask": left_padding(prompt)} if batch > 1 else {}))
    twins.assert_fast()
