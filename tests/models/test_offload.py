"""Weights that are elsewhere until a hook fetches them."""

import pytest
import torch
from accelerate import cpu_offload, cpu_offload_with_hook, disk_offload, dispatch_model
from accelerate.hooks import remove_hook_from_module
from diffusers.hooks import apply_group_offloading

from tests.models.subjects import Ltx, counted, patched_copy
from tests.models.workflows import add_lora, before_and_after, check_workflow, each_subject

LTX = Ltx()


def whole_model(model, device, folder):
    cpu_offload_with_hook(model, device)


def sequential(model, device, folder):
    cpu_offload(model, device)


def sequential_to_disk(model, device, folder):
    disk_offload(model, folder, device)


def blocks(model, device, folder):
    apply_group_offloading(model, device, offload_type="block_level", num_blocks_per_group=1)


def blocks_to_disk(model, device, folder):
    apply_group_offloading(model, device, num_blocks_per_group=2, offload_to_disk_path=folder)


def leaves(model, device, folder):
    apply_group_offloading(model, device, offload_type="leaf_level", use_stream=device.type == "cuda")


def leaves_to_disk(model, device, folder):
    apply_group_offloading(model, device, offload_type="leaf_level", offload_to_disk_path=folder)


def device_map(model, device):
    """The first block on the disk, the second in the host's memory, and the rest on the device."""
    stack = next(name for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleList))
    body = stack.rpartition(".")[0]
    parents = {"": model, body: model.get_submodule(body)}
    names = [
        f"{prefix}.{name}".lstrip(".")
        for prefix, parent in parents.items()
        for name in (*parent._modules, *parent._parameters)
    ]
    place = 0 if device.type == "cuda" else "cpu"
    rest = {name: place for name in names if name not in (body, stack)}
    return {**rest, f"{stack}.0": "disk", f"{stack}.1": "cpu"}


def dispatched(model, device, folder):
    dispatch_model(model, device_map(model, device), offload_dir=folder)


@each_subject
@before_and_after
@pytest.mark.parametrize(
    "offload",
    [whole_model, sequential, sequential_to_disk, blocks, blocks_to_disk, leaves, leaves_to_disk, dispatched],
)
def test_offload(k, device, subject, offload, patch_first, tmp_path_factory):
    check_workflow(
        k,
        lambda: subject.build("cpu"),
        lambda model: offload(model, torch.device(device), str(tmp_path_factory.mktemp("weights"))),
        lambda model: [subject.run(model, device) for _ in range(2)],  # the second is prefetched
        patch_first,
    )


@each_subject
def test_loaded_with_a_device_map(k, device, subject, tmp_path, tmp_path_factory):
    saved = subject.build("cpu")
    saved.save_pretrained(tmp_path)

    def load():
        places, folder = device_map(saved, torch.device(device)), tmp_path_factory.mktemp("weights")
        options = {} if isinstance(subject, Ltx) else {"use_kernels": False}  # they would come from the Hub
        return type(saved).from_pretrained(tmp_path, device_map=places, offload_folder=str(folder), **options)

    check_workflow(k, load, torch.nn.Module.eval, lambda model: subject.run(model, device), False)


@each_subject
@before_and_after
@pytest.mark.parametrize("offload", [sequential, leaves_to_disk])
def test_offload_with_a_lora(k, subject, offload, patch_first, tmp_path_factory):
    def change(model):
        add_lora(subject, model, "cpu")
        offload(model, torch.device("cpu"), str(tmp_path_factory.mktemp("weights")))

    check_workflow(
        k, lambda: subject.build("cpu"), change, lambda model: subject.run(model, "cpu"), patch_first
    )


@each_subject
@torch.no_grad()
def test_the_patch_outlives_removed_hooks(k, device, subject):
    model = subject.build(device)
    twin = patched_copy(k, model)
    usual = counted(lambda: subject.run(twin, device))[1]
    cpu_offload(model, torch.device(device))
    k.patch(model)
    remove_hook_from_module(model, recurse=True)
    assert counted(lambda: subject.run(model.to(device), device))[1] == usual


@before_and_after
@pytest.mark.parametrize("method", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_pipeline_offload(k, device, method, patch_first):
    """A pipeline takes its hooks off and puts them on again after every call."""
    if (device, method) == ("cpu", "enable_sequential_cpu_offload"):
        pytest.skip("a stock pipeline cannot do this with the CPU as its device")

    def two_calls(pipe):
        return [LTX.denoise(pipe) for _ in range(2)]

    ops = check_workflow(
        k, LTX.pipeline, lambda pipe: getattr(pipe, method)(device=device), two_calls, patch_first
    )
    assert ops["norm_rope_qk"] + ops["rope_qk"] == 8
