"""The workflows that only transformers has."""

import pytest
import torch
from peft import get_peft_model
from peft.helpers import rescale_adapter_scale

from tests.models.subjects import Llama, assert_matches, counted
from tests.models.workflows import before_and_after, check_workflow, lora_config

QWEN3, WINDOWED = Llama("qwen3"), Llama("mistral", sliding_window=5)
pytestmark = before_and_after


def generate(model, prompt, **options):
    mask = torch.ones_like(prompt)
    mask[0, :4] = 0  # left padding
    torch.manual_seed(0)
    options = {"max_new_tokens": 4, "pad_token_id": 0, "disable_compile": True, **options}
    return model.generate(
        input_ids=prompt, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options
    )


def logits(model):
    return generate(model, QWEN3.prompt("cpu")).logits


class Holder(torch.nn.Module):
    """peft returns another object for each step."""

    def __init__(self):
        super().__init__()
        self.model = QWEN3.build("cpu")


def scaled_logits(model):
    with rescale_adapter_scale(model, 0.5):
        return logits(model)


def disabled_logits(model):
    with model.disable_adapter():
        return logits(model)


# What is done to a loaded LoRA, how it is run, and whether the adapter is still to be applied.
LORA_USES = {
    "loaded": (lambda model: model, logits, True),
    "scaled": (lambda model: model, scaled_logits, True),
    "disabled": (lambda model: model, disabled_logits, False),
    "merged and unloaded": (lambda model: model.merge_and_unload(), logits, False),
    "unloaded": (lambda model: model.unload(), logits, False),
}


@pytest.mark.parametrize(("use", "run", "is_applied"), LORA_USES.values(), ids=LORA_USES)
def test_lora(k, use, run, is_applied, patch_first):
    def change(holder):
        config = lora_config(QWEN3, task_type="CAUSAL_LM", modules_to_save=["input_layernorm"])
        adapted = get_peft_model(holder.model, config).eval()
        for name, parameter in adapted.named_parameters():
            if "modules_to_save" in name:  # peft's deep copy of a patched norm
                parameter.data.mul_(1.5)
        logits(adapted)
        holder.model = use(adapted)

    ops = check_workflow(k, Holder, change, lambda holder: run(holder.model), patch_first)
    assert (bool(ops["linear_glu"]), bool(ops["pack_lora"])) == (True, is_applied)


GENERATION_SETTINGS = {
    "greedy": {},
    "sampling": {"do_sample": True},
    "beams": {"num_beams": 2},
    "static": {"cache_implementation": "static"},
}


@pytest.mark.parametrize("subject", [QWEN3, WINDOWED], ids=["qwen3", "window"])
@pytest.mark.parametrize("settings", GENERATION_SETTINGS.values(), ids=GENERATION_SETTINGS)
def test_generation(k, subject, settings, patch_first):
    def change(model):
        model.generation_config.update(**settings)
        logits(model)  # a static cache stays on the model

    check_workflow(k, lambda: subject.build("cpu"), change, logits, patch_first)


@pytest.mark.parametrize("subject", [QWEN3, WINDOWED], ids=["qwen3", "window"])
def test_a_conversation_continues_across_patch_and_unpatch(k, subject, patch_first):
    """One turn is patched and the other is not."""

    def second_turn(model, between):
        first = generate(model, subject.prompt("cpu"))
        between(model)
        prompt = torch.cat([first.sequences, subject.prompt("cpu", 1)], dim=1)
        return counted(lambda: generate(model, prompt, past_key_values=first.past_key_values).logits)

    expected, _ = second_turn(subject.build("cpu"), torch.nn.Module.eval)
    model = subject.build("cpu")
    if patch_first:
        k.patch(model, strict=True)
    result, ops = second_turn(model, k.unpatch if patch_first else k.patch)
    assert_matches(result, expected)
    assert bool(ops) != patch_first


@pytest.mark.parametrize("flag", ["output_attentions", "output_hidden_states"])
@pytest.mark.parametrize("generating", [False, True], ids=["forward", "generate"])
def test_recorded_outputs(k, flag, generating, patch_first):
    def record(model):
        prompt = QWEN3.prompt("cpu")
        outputs = generate(model, prompt, **{flag: True}) if generating else model(prompt, **{flag: True})
        recorded = outputs[flag.removeprefix("output_")]
        assert len(recorded[0] if generating else recorded) == (2 if flag == "output_attentions" else 3)
        return recorded, outputs.logits

    def change(model):
        if flag == "output_attentions":  # sdpa has no weights to give
            model.set_attn_implementation("eager")
        record(model)  # the first such call leaves hooks behind

    check_workflow(k, lambda: QWEN3.build("cpu"), change, record, patch_first)
