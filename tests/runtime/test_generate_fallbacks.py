"""What the fast path does not cover gives the stock result, and the report says why."""

import functools

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import CompileConfig, DynamicCache, LlamaForCausalLM, StaticCache
from transformers.cache_utils import DynamicLayer
from transformers.generation import utils as generation_utils
from transformers.models.llama import modeling_llama

from tests.models.subjects import Llama
from tests.models.workflows import Shrinking
from tests.runtime.generating import Twins, cache_name, generate, prompt_of

CALLS = {
    "beam search": {"num_beams": 2},
    "assisted generation": {"prompt_lookup_num_tokens": 2},
    "compile_config is set": {
        "cache_implementation": "static",
        "compile_config": CompileConfig(),
        "disable_compile": True,
    },
    "output_hidden_states is set": {"output_hidden_states": True},
    "use_cache is off": {"use_cache": False},
    "is_causal is set": {"is_causal": True},
    "custom_generate is set": {"custom_generate": generation_utils.GenerationMixin._sample},
    "the batch is 257": {"do_sample": True, "num_return_sequences": 257},
}


@pytest.mark.parametrize("reason", CALLS)
def test_calls(k, device, reason):
    twins = Twins(k, device)
    twins.check(prompt_of(device, batch=1), **CALLS[reason])
    twins.assert_ordinary(reason)
    twins.check()
    twins.assert_fast()


def test_attentions(k):
    twins = Twins(k, "cpu", attn_implementation="eager")
    assert "will take the ordinary path: the attention implementation is eager" in str(twins.report)
    ours, _ = twins.check(output_attentions=True, return_dict_in_generate=True)
    assert len(ours.attentions[-1]) == 2
    twins.assert_ordinary("output_attentions is set")


class LoggingCache(DynamicCache):
    pass


def narrow_cache(config):
    return DynamicCache(config=Llama("mistral", sliding_window=4).build("cpu").config)


@pytest.mark.parametrize(
    ("reason", "make"),
    [
        ("the cache is a StaticCache", lambda config: StaticCache(config, max_cache_len=32)),
        ("the cache is a LoggingCache", lambda config: LoggingCache()),
        ("the cache's window is not the model's", narrow_cache),
    ],
)
def test_caches(k, device, reason, make):
    twins = Twins(k, device)
    twins.compare(
        lambda model: generate(model, disable_compile=True, **{cache_name(model): make(model.config)})
    )
    twins.assert_ordinary(reason)


def halve(module, inputs, output):
    return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2


@pytest.mark.parametrize("name", [*Llama.hookable, "lm_head", "model.embed_tokens", "model.rotary_emb"])
def test_hooks_come_and_go(k, graph_device, name):
    twins = Twins(k, graph_device)
    twins.check()
    handles = [model.get_submodule(name).register_forward_hook(halve) for model in twins.models]
    twins.check()
    twins.assert_ordinary(f"{name} has hooks")
    for handle in handles:
        handle.remove()
    twins.check()
    twins.assert_fast()


def wrap_forward(name):
    def change(model):
        module = model.get_submodule(name)
        module.forward = functools.wraps(module.forward)(functools.partial(module.forward))

    return change


def wrap_preparation(model):
    model.prepare_inputs_for_generation = functools.partial(model.prepare_inputs_for_generation)


def make_strided(model):
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.data = weight.data.T.contiguous().T


CHANGES = {
    "the model has hooks": lambda model: model.register_forward_pre_hook(lambda *_: None),
    "the model has a wrapped forward": wrap_forward(""),
    "lm_head has a wrapped forward": wrap_forward("lm_head"),
    "model.layers.1 is wrapped or not patched": wrap_forward("model.layers.1"),
    "prepare_inputs_for_generation is overridden": wrap_preparation,
    "up_proj is strided or misaligned": make_strided,
    "the embedding has a max_norm": lambda model: setattr(model.model.embed_tokens, "max_norm", 1e3),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_changed_models(k, device, reason):
    twins = Twins(k, device)
    for model in twins.models:
        CHANGES[reason](model)
    twins.check()
    twins.assert_ordinary(reason)


@pytest.mark.parametrize(
    ("reason", "config"), [("head_dim of 24", {"head_dim": 24}), ("MLP's width", {"intermediate_size": 180})]
)
def test_sizes(k, device, reason, config):
    twins = Twins(k, device, **config)
    assert reason in str(twins.report)
    twins.check()
    twins.assert_ordinary(reason)


def test_an_unknown_adapter_is_ordinary_until_it_is_merged(k, graph_device):
    twins, adapted = Twins(k, graph_device), {}
    twins.check()
    for model in twins.models:
        torch.manual_seed(0)
        config = LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"], use_dora=True)
        adapted[model] = get_peft_model(model, config)
    twins.compare(lambda model: generate(adapted[model]))
    assert twins.latest.fused_steps == 0
    twins.check()
    twins.assert_ordinary("v_proj")
    for each in adapted.values():
        each.merge_and_unload()
    twins.check()
    twins.assert_fast()


def test_offload(k, device):
    from accelerate import cpu_offload

    twins, prompt = Twins(k, device), prompt_of(device)
    for model in twins.models:
        cpu_offload(model, torch.device(device))
    twins.check(prompt)
    twins.assert_ordinary("has a wrapped forward")


def test_autocast_and_dropout(k, device):
    twins = Twins(k, device, attention_dropout=0.5)
    with torch.autocast(
        device, torch.bfloat16 if device == "cpu" or twins.ours.dtype == torch.half else torch.half
    ):
        generate(twins.ours)
    twins.assert_ordinary("autocast is on")
    generate(twins.ours.train())
    twins.assert_ordinary("attention has dropout")


@pytest.mark.gpu
def test_fp32_and_a_gpu_that_is_switched_off(k, monkeypatch):
    twins = Twins(k, "cuda", dtype=torch.float32)
    twins.check()
    twins.assert_ordinary("do not take torch.float32")
    monkeypatch.setattr(k.runtime.generation.coverage, "GRAPH_GPUS", ())
    twins = Twins(k, "cuda")
    twins.check()
    twins.assert_ordinary("switched off")


@pytest.mark.gpu
def test_bf16_on_turing(k, monkeypatch):
    monkeypatch.setattr(k.dispatch.paths, "major", lambda gpu: 7)
    twins = Twins(k, "cuda", dtype=torch.bfloat16)
    twins.check()
    twins.assert_ordinary("do not take torch.bfloat16")


class OwnGenerate(LlamaForCausalLM):
    def generate(self, *args, **kwargs):
        return super().generate(*args, **kwargs)[:, 1:]


class OwnForward(LlamaForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        output = super().forward(input_ids, attention_mask, position_ids, **kwargs)
        output.logits = output.logits.tanh()
        return output


def test_a_subclass_with_its_own_forward(k):
    twins = Twins(k, "cpu", OwnForward(Llama().build("cpu").config).eval())
    assert "has a forward of its own" in str(twins.report)
    twins.check()
    twins.assert_ordinary("has a forward of its own")


def test_a_subclass_with_its_own_generate_keeps_it_and_is_fast(k):
    twins = Twins(k, "cpu", OwnGenerate(Llama().build("cpu").config).eval())
    twins.check()
    twins.assert_fast()


def shrinking_values(update):
    return functools.wraps(update)(
        lambda self, key, value, *args, **kwargs: update(self, key, value / 2, *args, **kwargs)
    )


def reversing_tokens(prepare):
    return functools.wraps(prepare)(
        lambda self, tokens, *args, **kwargs: prepare(self, 255 - tokens, *args, **kwargs)
    )


@pytest.mark.parametrize(
    ("holder", "name", "wrap", "reason"),
    [
        (DynamicLayer, "update", shrinking_values, "update has been replaced"),
        (
            generation_utils.GenerationMixin,
            "prepare_inputs_for_generation",
            reversing_tokens,
            "is overridden",
        ),
        (modeling_llama, "rotate_half", lambda function: lambda x: -function(x), "self_attn is wrapped"),
        (
            torch.nn.functional,
            "embedding",
            lambda function: lambda *args: 2 * function(*args),
            "embed_tokens",
        ),
    ],
)
def test_a_function_that_is_replaced_after_patch(k, graph_device, monkeypatch, holder, name, wrap, reason):
    twins = Twins(k, graph_device)
    twins.check()
    with monkeypatch.context() as scope:
        scope.setattr(holder, name, wrap(getattr(holder, name)))
        twins.check()
        twins.assert_ordinary(reason)
    twins.check()
    twins.assert_fast()


def test_a_function_mode_sees_every_step_but_a_default_device_costs_nothing(k, graph_device):
    twins = Twins(k, graph_device)
    with Shrinking(torch.nn.functional.linear):
        twins.check()
    twins.assert_ordinary("a torch function mode is on")
    prompt = prompt_of(graph_device)
    with torch.device(graph_device):
        twins.check(prompt)
    twins.assert_fast()


def test_a_later_release_with_another_loop(k, monkeypatch):
    release = {"__name__": generation_utils.__name__, "loop": generation_utils.GenerationMixin._sample}
    exec("def _sample(self, input_ids, **others): return loop(self, input_ids, **others)", release)
    monkeypatch.setattr(generation_utils.GenerationMixin, "_sample", release["_sample"])
    twins = Twins(k, "cpu")
    twins.check()
    twins.assert_ordinary("unknown decoding loop")


def test_a_generate_that_was_wrapped_first_keeps_its_wrapper(k):
    model = Llama().build("cpu")
    wrapper = model.generate = functools.partial(model.generate, max_new_tokens=3)
    (latest,) = k.patch(model).generation
    model.generate(prompt_of("cpu"))
    assert latest.fused_steps == 2
    k.unpatch(model)
    assert model.generate is wrapper
