"""Unmerged LoRAs stay on the fast path of generate()."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.models.subjects import DECODERS
from tests.runtime.generating import STEPS, Twins, generate, prompt_of


def config_of(rank=4, layers="all-linear", **options):
    return LoraConfig(r=rank, lora_alpha=6, target_modules=layers, init_lora_weights=False, **options)


def add(twins, name="default", **options):
    for model in twins.models:
        torch.manual_seed(len(name))
        model.add_adapter(config_of(**options), name)
        model.eval()
    twins.exact.load_state_dict(twins.stock.state_dict())


@pytest.mark.parametrize(
    "config",
    [{}, DECODERS["phi4"], DECODERS["gemma3"], DECODERS["olmo2"]],
    ids=["llama", "phi4", "gemma3", "olmo2"],
)
@pytest.mark.parametrize("batch", [2, 19])
def test_a_lora_on_all_layers(k, graph_device, config, batch):
    twins = Twins(k, graph_device, **config)
    add(twins)
    twins.check(prompt_of(graph_device, batch))
    twins.assert_fast()


def test_a_change_between_calls_takes_effect(k, graph_device):
    def change_weights(model):
        model.model.layers[0].self_attn.v_proj.lora_B["default"].weight.data *= -2

    twins = Twins(k, graph_device)
    add(twins, layers=["q_proj", "v_proj", "lm_head"], use_rslora=True)
    add(twins, "second", rank=12, layers=["v_proj", "up_proj"], lora_dropout=0.5)
    for change in (
        lambda model: model.set_adapter("default"),
        change_weights,
        lambda model: model.set_adapter(["default", "second"]),
        lambda model: model.model.layers[1].mlp.up_proj.scale_layer(3),
        lambda model: model.disable_adapters(),
        lambda model: model.enable_adapters(),
    ):
        for model in twins.models:
            change(model)
        twins.check()
        twins.assert_fast()


def test_a_peft_model_whose_adapters_are_fp32(k, graph_device):
    twins, wrapped = Twins(k, graph_device), {}
    for model in twins.models:
        wrapped[model] = get_peft_model(model, config_of(task_type="CAUSAL_LM")).eval()
        model.load_state_dict(copy.deepcopy(twins.ours.state_dict()))
    assert twins.ours.model.layers[0].mlp.up_proj.lora_A["default"].weight.dtype == torch.float32
    twins.compare(lambda model: generate(wrapped[model]))
    twins.assert_fast()

    def without(model):
        with wrapped[model].disable_adapter():
            return generate(wrapped[model])

    twins.compare(without)
    twins.assert_fast()
    twins.compare(lambda model: generate(wrapped[model], adapter_names=["default", "__base__"]))
    twins.assert_ordinary("hooks")


@pytest.mark.parametrize("change", ["scale", "disable", "weights"])
def test_a_change_during_a_call_takes_effect(k, graph_device, change):
    twins = Twins(k, graph_device)
    add(twins)

    def run(model):
        layer = model.model.layers[1].mlp.down_proj

        class Streamer:
            calls = 0

            def put(self, tokens):
                self.calls += 1
                if self.calls == 5 and change == "weights":
                    layer.lora_B["default"].weight.data *= 4
                elif self.calls == 5:
                    layer.scale_layer(4) if change == "scale" else layer.enable_adapters(False)

            def end(self):
                pass

        return generate(model, streamer=Streamer())

    twins.compare(run)
    assert twins.latest.fused_steps == (STEPS if change == "weights" else 3)


@pytest.mark.parametrize(
    ("options", "reason"), [({"use_dora": True}, "DoRA"), ({"layers": ["embed_tokens"]}, "embed_tokens")]
)
def test_other_adapters_take_the_ordinary_path(k, options, reason):
    twins = Twins(k, "cpu")
    add(twins, **options)
    twins.check()
    twins.assert_ordinary(reason)
