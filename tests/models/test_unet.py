"""GroupNorm and the residual layers of Stable Diffusion's UNet. test_families.py has the workflows."""

import pytest
import torch

from tests.accuracy import assert_model_accurate
from tests.models.family_subjects import SD15, SDXL, UNet, ops_of_a_match
from tests.models.subjects import counted, patched_copy
from tests.ops.channel_ops import EMULATED


def group_norms(model):
    return sum(isinstance(each, torch.nn.GroupNorm) for each in model.modules())


@pytest.mark.parametrize("subject", [SD15, SDXL], ids=repr)
@torch.no_grad()
def test_every_group_norm_is_ours(k, device, subject):
    stock = subject.build(device, torch.bfloat16)
    with k.dispatch.paths.force("group_norm"):
        result, ops = counted(lambda: subject.run(patched_copy(k, stock), device))
    assert ops["group_norm"] == group_norms(stock)
    assert_model_accurate(result, subject.run(stock, device), subject.run(stock.float(), device))


@pytest.mark.parametrize(
    "config",
    [{}, {"resnet_time_scale_shift": "scale_shift"}, {"act_fn": "mish"}, {"mid_block_scale_factor": 2.0}],
    ids=str,
)
def test_configs_on_the_emulated_kernel(k, config):
    subject = UNet("sd15", **config)
    with EMULATED.running(k):
        assert ops_of_a_match(k, subject)["group_norm"] == group_norms(subject.build("cpu"))


@torch.no_grad()
def test_a_gpu_without_the_path_keeps_pytorchs(k, monkeypatch):
    ours = patched_copy(k, SD15.build("cpu"))
    monkeypatch.setattr(k.dispatch.paths, "takes", lambda path, device: False)
    assert "group_norm" not in counted(lambda: SD15.run(ours, "cpu"))[1]
