"""`layers` under kernels' `kernelize` and transformers' `use_kernels`."""

import pytest
import torch
from kernels import LayerRepository, Mode, kernelize, use_kernel_mapping
from transformers import AutoModelForCausalLM, KernelConfig
from transformers.activations import ACT2FN
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.llama import modeling_llama

from tests.models.subjects import Llama, assert_matches, counted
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


@pytest.mark.parametrize("patch_first", [False, True])
def test_kernelize_beside_patch(k, device, patch_first):
    model = LLAMA.build(device)
    expected = LLAMA.run(model, device)
    if patch_first:
        k.patch(model)
    k.patch(kernelized(k, model, device))
    result, ops = counted(lambda: LLAMA.run(model, device))
    assert_matches(result, expected)
    assert (ops["rmsnorm"], ops["rope_qk"]) == (5, 2)
    k.unpatch(model)
    assert torch.equal(LLAMA.run(model, device), LLAMA.run(kernelized(k, LLAMA.build(device), device), device))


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
