"""One of two gloo ranks: `python -m tests.models.ranks RANK FOLDER` writes each case's failure, or null."""

import functools
import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from diffusers import ContextParallelConfig, TensorParallelConfig
from peft import LoraConfig
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from tests.models.family_subjects import FLUX2, QWEN_IMAGE, WAN_I2V
from tests.models.subjects import Llama, Ltx, assert_matches
from tests.models.workflows import assert_gradients_match, check_workflow, gradients
from tools.local import load_kernels

LTX, QWEN3 = Ltx(), Llama("qwen3")


def forward(subject):
    return lambda model: subject.run(model, "cpu")


def backward(subject):
    def run(model):
        found = gradients(subject, model, "cpu")
        return {
            name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in found.items()
        }

    return run


def generate(model):
    options = {"max_new_tokens": 3, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(QWEN3.prompt("cpu"), **options).logits


def check_parallel(k, subject, change, runs, patch_first, build=None):
    """Against stock under the same parallelism, which has to agree with one process."""
    for run in runs:
        alone = run(subject.build("cpu"))

        def compare(ours, stock, alone=alone):
            matches = assert_gradients_match if isinstance(ours, dict) else assert_matches
            matches(ours, stock)
            matches(ours, alone)

        check_workflow(k, build or (lambda: subject.build("cpu")), change, run, patch_first, compare=compare)


def split_tokens(model, degree="ulysses_degree"):
    with mock.patch("torch.accelerator.device_count", return_value=1):  # diffusers divides by it
        model.enable_parallelism(config=ContextParallelConfig(**{degree: 2}))


UNMASKED = {"encoder_attention_mask": None, "return_dict": False}


def context_parallel(k, patch_first, folder):
    check_parallel(k, LTX, split_tokens, [lambda model: LTX.run(model, "cpu", **UNMASKED)], patch_first)


@torch.no_grad()
def context_parallel_raises_where_stock_does(k, patch_first, folder):
    for degree, arguments in (
        ("ulysses_degree", {"return_dict": False}),  # a mask
        ("ulysses_degree", {**UNMASKED, "per_token": True}),
        ("ulysses_degree", {**UNMASKED, "return_dict": True}),
        ("ring_degree", UNMASKED),
    ):
        stock, ours = LTX.build("cpu"), LTX.build("cpu")
        if patch_first:
            k.patch(ours)
        split_tokens(stock, degree), split_tokens(ours, degree)
        k.patch(ours, strict=True)
        for model in (stock, ours):
            with pytest.raises((RuntimeError, ValueError), match=r"must match|Expected output|return_lse"):
                LTX.run(model, "cpu", **arguments)


def context_parallel_families(k, patch_first, folder):
    for subject in (WAN_I2V, QWEN_IMAGE, FLUX2):
        run = functools.partial(subject.run, device="cpu", return_dict=False)
        check_parallel(k, subject, split_tokens, [run], patch_first)


def diffusers_tensor_parallel(k, patch_first, folder):
    def split(model):
        with (
            mock.patch("torch.accelerator.device_count", return_value=1),
            mock.patch("diffusers.hooks.tensor_parallel._SUPPORTED_TP_DEVICES", ("cpu",)),
        ):
            model.enable_parallelism(config=TensorParallelConfig(tp_degree=2))

    for subject in (QWEN_IMAGE, FLUX2):
        check_parallel(k, subject, split, [forward(subject)], patch_first)


def transformers_tensor_parallel(k, patch_first, folder):
    def load():
        config = DistributedConfig(tp_size=2)
        return AutoModelForCausalLM.from_pretrained(folder, distributed_config=config, use_kernels=False)

    check_parallel(k, QWEN3, torch.nn.Module.eval, [forward(QWEN3), generate, backward(QWEN3)], False, load)


def torch_tensor_parallel(k, patch_first, folder):
    def split(model):
        plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        plan |= {f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")}
        plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
        for layer in model.model.layers:
            parallelize_module(layer, init_device_mesh("cpu", (2,)), plan)

    check_parallel(k, QWEN3, split, [forward(QWEN3), generate], patch_first)


def shard(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList)):
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def fsdp_ltx(k, patch_first, folder):
    check_parallel(k, LTX, shard, [forward(LTX), backward(LTX)], patch_first)


def fsdp_qwen3(k, patch_first, folder):
    check_parallel(k, QWEN3, shard, [forward(QWEN3), generate, backward(QWEN3)], patch_first)


def fsdp_lora(k, patch_first, folder):
    def build():
        model = QWEN3.build("cpu")
        torch.manual_seed(0)
        model.add_adapter(LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
        return model

    @torch.enable_grad()
    def run(model):
        prompt = QWEN3.prompt("cpu")
        model.zero_grad()
        model.train()(prompt, labels=prompt).loss.backward()
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        return {name: each.grad.full_tensor() for name, each in trained.items()}

    check_workflow(k, build, shard, run, patch_first, compare=assert_gradients_match)


CASES = {
    f"{case.__name__}-{'after' if patch_first else 'before'}": (case, patch_first)
    for case in (
        context_parallel,
        context_parallel_raises_where_stock_does,
        context_parallel_families,
        diffusers_tensor_parallel,
        transformers_tensor_parallel,
        torch_tensor_parallel,
        fsdp_ltx,
        fsdp_qwen3,
        fsdp_lora,
    )
    for patch_first in (False, True)
    if not (patch_first and case is transformers_tensor_parallel)  # it shards while it loads
}


def failure_of(case, *arguments):
    try:
        case(*arguments)
    except Exception:
        return traceback.format_exc()
    return None


def main(rank, folder):
    torch.set_num_threads(1)
    k, failures = load_kernels(), {}
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    for name, (case, patch_first) in CASES.items():
        failures[name] = failure_of(case, k, patch_first, folder / "model")
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
