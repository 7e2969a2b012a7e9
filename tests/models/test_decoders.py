"""What sets the other decoders apart from Llama. test_generate.py has their steps."""

import copy

import pytest
import torch
from peft import LoraConfig
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

from tests.accuracy import assert_model_accurate
from tests.gpu_checks import gpu_half
from tests.models.subjects import DECODERS, Llama, assert_matches, counted, patched_copy
from tests.ops.probes import Calls
from tests.runtime.generating import STEPS, Twins, cache_name, generate, left_padding, prompt_of

SUBJECTS = {name: Llama(**config) for name, config in DECODERS.items()}
each_subject = pytest.mark.parametrize("subject", SUBJECTS.values(), ids=SUBJECTS)
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [6.0] * 8, "rope_theta": 1e4}


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.shapes.update(each.shape for each in args if torch.is_tensor(each))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", SUBJECTS)
@torch.no_grad()
def test_a_prefill(k, device, name):
    subject = SUBJECTS[name]
    stock = subject.build(device)
    result, ops = counted(lambda: subject.run(patched_copy(k, stock), device))
    assert_matches(result, subject.run(stock, device))
    assert ops["rope_qk"] + ops["rope"] / 2 == (1 if name == "smollm3" else 2)
    assert ops["linear_glu"] + ops["swiglu"] + ops["gelu"] == 2
    stock = subject.build(device, torch.bfloat16)
    results = [subject.run(each, device) for each in (patched_copy(k, stock), stock)]
    assert_model_accurate(*results, subject.run(stock.float(), device))


@each_subject
@pytest.mark.parametrize("has_lora", [False, True])
def test_training_and_adapters(k, subject, has_lora):
    stock = subject.build("cpu")
    if has_lora:
        stock.add_adapter(LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    ours = patched_copy(k, stock)
    with torch.no_grad():
        assert_matches(subject.run(ours, "cpu"), subject.run(stock, "cpu"))
    for model in (ours, stock):
        subject.run(model.train(), "cpu").square().mean().backward()
    assert_matches(
        *([each.grad for each in model.parameters() if each.requires_grad] for model in (ours, stock))
    )


@pytest.mark.parametrize("name", ["granite", "phi3"])
@torch.no_grad()
def test_compiled_under_autocast_and_in_int8(k, name):
    subject = Llama(**DECODERS[name], intermediate_size=128)
    stock = subject.build("cpu")
    ours, expected = patched_copy(k, stock), subject.run(stock, "cpu")
    assert_matches(subject.run(torch.compile(ours, backend="eager", fullgraph=True), "cpu"), expected)
    with torch.autocast("cpu"):
        assert_model_accurate(subject.run(ours, "cpu"), subject.run(stock, "cpu"), expected)
    k.patch(ours.bfloat16(), int8="linear", strict=True)
    result, ops = counted(lambda: subject.run(ours, "cpu"))
    assert ops["linear_glu_int8"] == 2
    assert (result - expected).norm() < 0.08 * expected.norm()


@pytest.mark.parametrize("factor", [0.22, 1 / 3, -0.999, 0.0, 12])
def test_a_constant_gate_is_not_rounded_to_bf16(k, factor):
    values, table, _ = k.fused.residual.constant_gate(torch.empty(8, dtype=torch.bfloat16), factor)
    assert (values.double() + table.double() - factor).abs().max() <= 2**-16 * abs(factor)


def test_granites_factors_are_read_at_every_call(k, graph_device):
    twins = Twins(k, graph_device, **DECODERS["granite"])
    twins.check()
    for model in twins.models:
        model.model.layers[1].residual_multiplier, model.model.embedding_multiplier = 0.7, 3
        model.config.logits_scaling = 2
    twins.check()
    twins.assert_fast()


def test_phi3s_dropout(k):
    twins = Twins(k, "cpu", family="phi3", resid_pdrop=0.3)
    twins.check()
    twins.assert_fast()
    for model in twins.models:
        model.train()
    twins.check()
    twins.assert_ordinary("resid_attn_dropout is active")


def test_gemma2s_attention_weights_are_there_for_whoever_asks(k):
    stock = SUBJECTS["gemma2"].build("cpu")
    stock.set_attn_implementation("eager")
    with torch.no_grad():
        outputs = [each(prompt_of("cpu"), output_attentions=True) for each in (patched_copy(k, stock), stock)]
    assert_matches(*(each.attentions for each in outputs))


def test_a_bidirectional_gemma3(k):
    twins = Twins(k, "cpu", **DECODERS["gemma3"], use_bidirectional_attention=True)
    twins.check(attention_mask=left_padding(prompt_of("cpu")))
    twins.assert_ordinary("not causal")


@pytest.mark.parametrize("has_image", [False, True])
def test_gemma3_inside_its_multimodal_wrapper(k, graph_device, has_image):
    text = SUBJECTS["gemma3"].build("cpu").config
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 8,
        "patch_size": 4,
    }
    config = Gemma3Config(
        text_config=text,
        vision_config=vision,
        mm_tokens_per_image=4,
        image_token_index=255,
        eos_token_id=None,
    )
    model = Gemma3ForConditionalGeneration(config).eval()
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    twins = Twins(
        k, graph_device, model.to(graph_device, torch.float32 if graph_device == "cpu" else gpu_half())
    )
    prompt, images = prompt_of(graph_device, vocabulary=255), torch.randn(2, 3, 8, 8, device=graph_device)
    prompt[:, 6:10] = 255 if has_image else 7

    def run(each):
        inputs = (
            {"pixel_values": images.to(model.dtype).to(each.dtype), "token_type_ids": (prompt == 255).long()}
            if has_image
            else {}
        )
        return generate(each, prompt, attention_mask=left_padding(prompt), suppress_tokens=[255], **inputs)

    twins.compare(run)
    twins.assert_fast()


@pytest.mark.parametrize(
    "config",
    [{}, {"family": "mistral", "sliding_window": 5}, *DECODERS.values()],
    ids=["llama", "mistral", *DECODERS],
)
@torch.no_grad()
def test_a_padded_prompt_needs_no_dense_mask(k, where, config):
    stock, prompt = Llama(**config).build(where, torch.bfloat16), prompt_of(where, 3, 37)
    ours, mask = patched_copy(k, stock), left_padding(prompt)
    with Shapes() as seen:
        result, ops = counted(lambda: ours(prompt, attention_mask=mask).logits[mask.bool()])
    assert ops["attention"] + ops["attention_softcap"] == 2
    assert any(shape[-2:] == (37, 37) for shape in seen.shapes) == (
        stock.config._attn_implementation == "eager"
    )
    assert_model_accurate(
        result,
        *(
            each(prompt, attention_mask=mask).logits[mask.bool()]
            for each in (stock, copy.deepcopy(stock).float())
        ),
    )


@pytest.mark.parametrize("config", [{}, {"family": "mistral", "sliding_window": 5}], ids=["llama", "mistral"])
@torch.no_grad()
def test_nor_does_one_with_no_mask_unless_its_positions_pack_sequences(k, config):
    stock, prompt = Llama(**config).build("cpu"), prompt_of("cpu", 3, 37)
    ours, packed = patched_copy(k, stock), {"position_ids": torch.arange(37)[None] % 20, "use_cache": False}
    with Shapes() as seen, Calls() as calls:
        result = ours(prompt, use_cache=False).logits
    assert not any(shape[-2:] == (37, 37) for shape in seen.shapes)
    assert not any("scalar_dense" in str(function) for function, _ in calls.seen)  # it would wait for a GPU
    assert_matches(result, stock(prompt).logits)
    assert_matches(ours(prompt, **packed).logits, stock(prompt, **packed).logits)


@pytest.mark.gpu
@torch.no_grad()
def test_a_users_cuda_graph_of_a_prompt_follows_its_mask(k):
    stock, prompt = Llama().build("cuda"), prompt_of("cuda")
    ours, mask, graph = patched_copy(k, stock), torch.ones_like(prompt), torch.cuda.CUDAGraph()
    ours(prompt, attention_mask=mask, use_cache=False)
    with torch.cuda.graph(graph):
        logits = ours(prompt, attention_mask=mask, use_cache=False).logits
    mask.copy_(left_padding(prompt))
    graph.replay()
    assert_matches(logits[mask.bool()], stock(prompt, attention_mask=mask).logits[mask.bool()])


@each_subject
@torch.no_grad()
def test_hidden_states_of_a_padded_prompt_as_a_text_encoder_gives_them(k, subject):
    stock, prompt = subject.build("cpu"), prompt_of("cpu")
    ours, inputs = (
        patched_copy(k, stock),
        {"attention_mask": left_padding(prompt), "output_hidden_states": True},
    )
    assert_matches(*(each.model(prompt, **inputs).hidden_states for each in (ours, stock)))


@pytest.mark.parametrize(("limit", "fast_steps"), [(14, 3), (11, 0), (10, STEPS), (19, STEPS)])
def test_phi3_starts_anew_when_its_text_outgrows_the_short_context(k, graph_device, limit, fast_steps):
    """The prompt has 11 tokens."""
    config = {"original_max_position_embeddings": limit, "rope_parameters": copy.deepcopy(LONGROPE)}
    twins = Twins(k, graph_device, family="phi3", **config)
    outputs = twins.compare(lambda model: generate(model, return_dict_in_generate=True))
    assert len({each[cache_name(twins.ours)].get_seq_length() for each in outputs}) == 1
    if fast_steps == STEPS:
        twins.assert_fast()
    else:
        twins.assert_ordinary(f"outgrown {limit} tokens", after=fast_steps)
