"""The workflows that test_families.py leaves out, on Wan, Qwen-Image and FLUX.2."""

import pytest
import torch
from diffusers.hooks import (
    FirstBlockCacheConfig,
    LayerSkipConfig,
    apply_first_block_cache,
    apply_layer_skip,
)
from torch.nn.utils import parametrizations

from tests.accuracy import assert_model_accurate
from tests.models import test_offload as offloads
from tests.models import test_workflows as workflows
from tests.models.family_subjects import FLUX2, QWEN_EDIT, WAN_I2V
from tests.models.subjects import assert_matches, counted, patched_copy
from tests.models.workflows import (
    assert_gradients_match,
    before_and_after,
    check_change,
    check_workflow,
    gradients,
)

each_family = pytest.mark.parametrize("subject", [WAN_I2V, QWEN_EDIT, FLUX2], ids=repr)


def cast_layerwise(subject, model, device):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def reparametrize(subject, model, device):
    for name, layer in list(model.named_modules()):
        if name.endswith(("to_k", "linear_in", "to_qkv_mlp_proj")):
            parametrizations.weight_norm(layer).parametrizations.weight.original0.mul_(2)


@each_family
@before_and_after
@pytest.mark.parametrize(
    "change", [workflows.fuse_lora, workflows.assign_other_weights, cast_layerwise, reparametrize]
)
def test_other_weights(k, subject, change, patch_first):
    check_change(k, subject, "cpu", change, patch_first)


@each_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@torch.no_grad()
def test_to_dtype_after_patch(k, where, subject, dtype):
    stock = subject.build(where)
    ours = patched_copy(k, stock)
    result, usual = (subject.run(model.to(dtype), where) for model in (ours, stock))
    assert_model_accurate(result, usual, subject.run(stock.float(), where))


@each_family
@before_and_after
@pytest.mark.parametrize("offload", [offloads.blocks, offloads.blocks_to_disk, offloads.leaves])
def test_group_offload(k, subject, offload, patch_first, tmp_path_factory):
    check_workflow(
        k,
        lambda: subject.build("cpu"),
        lambda model: offload(model, torch.device("cpu"), str(tmp_path_factory.mktemp("weights"))),
        lambda model: [subject.run(model, "cpu") for _ in range(2)],
        patch_first,
    )


@each_family
@torch.no_grad()
def test_it_is_saved_as_stock_and_loaded_in_bf16(k, subject, tmp_path):
    """Loading is what decides which of Wan's parameters stay in fp32."""
    patched_copy(k, subject.build("cpu", torch.bfloat16)).save_pretrained(tmp_path)
    built = subject.build("cpu", torch.bfloat16)
    loaded = type(built).from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    torch.testing.assert_close(loaded.state_dict(), built.state_dict(), rtol=0, atol=0)
    assert torch.equal(*(subject.run(patched_copy(k, model), "cpu") for model in (loaded, built)))


@pytest.mark.parametrize("subject", [WAN_I2V, QWEN_EDIT], ids=repr)  # it raises on a stock FLUX.2
@torch.no_grad()
def test_first_block_cache(k, subject):
    stock, results = subject.build("cpu"), []
    for model in (patched_copy(k, stock), stock):
        apply_first_block_cache(model, FirstBlockCacheConfig(threshold=0.2))
        with model.cache_context("cond"):
            results.append([counted(lambda model=model: subject.run(model, "cpu")) for _ in range(2)])
    for (ours, _), (expected, _) in zip(*results, strict=True):
        assert_matches(ours, expected)
    whole, cached = (ops["attention"] for _, ops in results[0])
    assert 0 < cached < whole


@pytest.mark.parametrize("subject", [WAN_I2V, FLUX2], ids=repr)  # it raises on a stock Qwen-Image edit model
@before_and_after
def test_a_skipped_block(k, subject, patch_first):
    def skip(subject, model, device):
        apply_layer_skip(
            model, LayerSkipConfig([0], "blocks" if subject is WAN_I2V else "transformer_blocks")
        )

    check_change(k, subject, "cpu", skip, patch_first)


@each_family
def test_a_lora_under_checkpointing_gets_the_stock_gradient(k, subject):
    check_workflow(
        k,
        lambda: subject.build("cpu"),
        lambda model: workflows.checkpoint_a_lora(subject, model, "cpu"),
        lambda model: gradients(subject, model, "cpu"),
        True,
        compare=assert_gradients_match,
    )


@each_family
@torch.no_grad()
def test_its_blocks_compile_whole_at_two_lengths(k, subject):
    torch.compiler.reset()
    stock = subject.build("cpu")
    ours = patched_copy(k, stock)
    ours.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    for length in (2, 3):
        assert_matches(subject.run(ours, "cpu", length), subject.run(stock, "cpu", length))
