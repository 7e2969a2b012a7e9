"""`layers` under kernels' `kernelize` and transformers' `use_kernels`."""

from types import MethodType

import pytest
import torch
from accelerate import cpu_offload
from kernels import LayerRepository, Mode, kernelize, use_kernel_mapping
from transformers import AutoModelForCausalLM, KernelConfig
from transformers.activations import ACT2FN
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama import modeling_llama

from tests.models.subjects import Llama, assert_matches, counted, patched_copy
from tests.models.workflows import before_and_after
from tests.runtime.generating import Twins
from tools.local import REPO_ID

LLAMA = Llama()
REVISION = "v1"  # given a version instead, kernels 0.16 asks the Hub even for a local build


@pytest.fixture(autouse=True)
def restored_rotary_function():
    """kernels 0.16 kernelizes the one function that all Llama models share."""
    yield
    vars(modeling_llama.apply_rotary_pos_emb).pop("forward", None)


def kernelized(k, model, device, mode=Mode.INFERENCE):
    mapping = {
        name: {device: LayerRepository(REPO_ID, layer_name=name, revision=REVISION, trust_remote_code=True)}
        for name in k.layers.__all__
    }
    with use_kernel_mapping(mapping, inherit_mapping=False):
        return kernelize(model, mode=mode, device=device)


@pytest.mark.parametrize("mode", [Mode.INFERENCE, Mode.TRAINING | Mode.TORCH_COMPILE], ids=str)
def test_kernelize(k, device, mode):
    model = kernelized(k, LLAMA.build(device), device, mode)
    result, ops = counted(lambda: LLAMA.run(model, device))
    assert ops == {"rmsnorm": 5, "rope_qk": 2, "silu": 2}
    assert_matches(result, LLAMA.run(LLAMA.build(device), device))


@before_and_after
def test_patch_stands_in_for_hub_layers_until_unpatch(k, device, patch_first):
    stock, model = (kernelized(k, LLAMA.build(device), device) for _ in range(2))
    expected, layers = counted(lambda: LLAMA.run(stock, device))
    plain = patched_copy(k, LLAMA.build(device))
    usual = counted(lambda: LLAMA.run(plain, device))[1]
    if patch_first:
        k.patch(model)
        kernelized(k, model, device)
    else:
        k.patch(model, strict=True)
    result, ops = counted(lambda: LLAMA.run(model, device))
    assert_matches(result, expected)
    assert ops == usual
    k.unpatch(model)
    result, ops = counted(lambda: LLAMA.run(model, device))
    assert torch.equal(result, expected)
    assert ops == layers


def test_a_kernelized_model_generates_on_the_fast_path(k):
    twins = Twins(k, "cpu", kernelized(k, LLAMA.build("cpu"), "cpu"))
    twins.check()
    twins.assert_fast()


def test_hub_layers_beneath_offload_hooks(k):
    model = cpu_offload(kernelized(k, LLAMA.build("cpu"), "cpu"), torch.device("cpu"))
    expected, layers = counted(lambda: LLAMA.run(model, "cpu"))
    k.patch(model, strict=True)
    assert_matches(counted(lambda: LLAMA.run(model, "cpu"))[0], expected)
    k.unpatch(model)
    assert counted(lambda: LLAMA.run(model, "cpu"))[1] == layers


def test_unpatch_does_not_bring_back_hub_layers_that_were_reset(k):
    model = kernelized(k, LLAMA.build("cpu"), "cpu")
    if not hasattr(model, "reset_kernels"):
        pytest.skip("transformers 5.17 cannot reset them")
    k.patch(model)
    model.reset_kernels()
    k.unpatch(model)
    assert not counted(lambda: LLAMA.run(model, "cpu"))[1]


def test_a_forward_set_over_a_hub_layer_keeps_running(k):
    model = kernelized(k, LLAMA.build("cpu"), "cpu")
    model.model.norm.forward = MethodType(lambda self, x: x * self.weight, model.model.norm)
    expected = LLAMA.run(model, "cpu")
    assert [entry.name for entry in k.patch(model).skipped] == ["model.norm"]
    assert_matches(LLAMA.run(model, "cpu"), expected)


@pytest.mark.parametrize("has_hub_layers", [False, True])
def test_a_loaded_model_stays_fast_when_it_changes_mode(k, device, tmp_path, has_hub_layers):
    """transformers 5.27 kernelizes it anew on `train()` and `eval()`."""
    twins = Twins(k, device)
    twins.stock.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=twins.stock.dtype).to(device)
    (twins.latest,), twins.models = k.patch(model, strict=True).generation, (model, *twins.models[1:])
    usual = counted(lambda: LLAMA.run(model, device))[1]
    model.cpu().train().eval().to(device)  # on a GPU it would download the Hub's layers
    if has_hub_layers:
        kernelized(k, model, device)
    assert counted(lambda: LLAMA.run(model, device))[1] == usual
    twins.check()
    twins.assert_fast()


@pytest.mark.parametrize("name", ["gelu", "gelu_pytorch_tanh"])
def test_activations(k, device, name):
    x = torch.randn(3, 40, device=device)
    layer = kernelized(k, ACT2FN[name], device)
    result, ops = counted(lambda: layer(x))
    assert ops == {"gelu": 1}
    torch.testing.assert_close(result, ACT2FN[name](x))


@pytest.mark.parametrize(
    ("source", "q", "table", "unsqueeze_dim"),
    [
        (modeling_llama, (2, 4, 5, 16), (1, 5, 16), 1),
        (modeling_llama, (2, 5, 4, 16), (2, 5, 16), 2),
        (modeling_llama, (2, 5, 4, 16), (5, 16), 1),
        (modeling_llama, (5, 4, 16), (5, 16), -2),
        (modeling_gpt_oss, (2, 4, 5, 16), (2, 5, 8), 1),
    ],
)
def test_rotary_layouts(k, device, source, q, table, unsqueeze_dim):
    inputs = [torch.randn(shape, device=device) for shape in (q, q, table, table)]
    expected = source.apply_rotary_pos_emb(*inputs, unsqueeze_dim)
    torch.testing.assert_close(k.layers.rotary_pos_emb()(*inputs, unsqueeze_dim), expected)


@pytest.mark.gpu  # transformers maps no kernels to the CPU
def test_use_kernels(k, tmp_path):
    device = "cuda"
    stock = LLAMA.build(device)
    stock.save_pretrained(tmp_path)
    config = KernelConfig(
        {"RMSNorm": {device: (f"{REPO_ID}:RMSNorm", {"revision": REVISION, "trust_remote_code": True})}},
        inherit_mapping=False,
    )
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=device, use_kernels=True, kernel_config=config
    )
    result, ops = counted(lambda: LLAMA.run(model, device))
    assert ops["rmsnorm"] == 5
    assert_matches(result, LLAMA.run(stock, device))
