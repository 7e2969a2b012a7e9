"""A LoRA's forward and backward pass under autocast, in fp32 over a few bf16 layers of true width."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .adapters import LAYERS
from .case import Case, Prepare, Result, Setting
from .contenders import compare, compile_blocks, compile_layers, patch_strictly, sharing_weights
from .models import Video, ltx_step_inputs

Loss = Callable[[Any], Tensor]


def _race(
    setting: Setting, eager: Any, loss_of: Loss, compiler: Any, rank: int, layers: Any
) -> Callable[[], Result]:
    """With a rank of zero, all the weights are trained."""
    from peft import LoraConfig

    if rank:
        eager.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=layers, init_lora_weights=False))
    trained = [each for each in eager.train().parameters() if each.requires_grad]
    for each in trained if rank else ():
        each.data = each.data.float()

    @torch.enable_grad()
    def step(model: Any) -> Tensor:
        with torch.autocast(setting.device, torch.bfloat16):
            loss = loss_of(model)
        return torch.autograd.grad(loss, trained)[len(trained) // 2]

    ours, compiled = patch_strictly(setting, sharing_weights(eager)), compiler(setting, eager)
    return compare(setting, step, rounds=16, ours=ours, compiled=compiled, eager=eager)


def _ltx(video: Video, rank: int, setting: Setting) -> Callable[[], Result]:
    from tools.random_models import ltx_transformer  # slow to import, and the op benchmarks do without

    model = ltx_transformer(
        "tiny" if setting.tiny else "2b", setting.device, torch.bfloat16, num_layers=2 if setting.tiny else 7
    )
    inputs = ltx_step_inputs(model, video._replace(width=64, height=32) if setting.tiny else video, batch=1)
    target = torch.randn_like(inputs["hidden_states"], dtype=torch.float32)
    return _race(
        setting,
        model,
        lambda each: (each(**inputs).sample - target).square().mean(),
        compile_blocks,
        rank,
        LAYERS,
    )


def _llama(batch: int, tokens: int, rank: int, widens: bool, setting: Setting) -> Callable[[], Result]:
    """With `widens`, the logits are returned in fp32, as accelerate does under `Trainer`."""
    from tools.random_models import causal_lm

    model = causal_lm("tiny" if setting.tiny else "8b", setting.device, torch.bfloat16, num_hidden_layers=4)
    text = torch.randint(
        model.config.vocab_size, (batch, 16 if setting.tiny else tokens), device=setting.device
    )

    def loss_of(each: Any) -> Tensor:
        outputs = each(text, labels=text, use_cache=False)
        if widens:
            outputs.logits = outputs.logits.float()
        return outputs.loss

    return _race(setting, model, loss_of, compile_layers, rank, "all-linear")


def cases() -> Iterator[Case]:
    workloads: list[tuple[str, Prepare, int]] = [
        ("LTX-2B rank 64, 6144 tokens", functools.partial(_ltx, Video(121), 64), 16),
        ("LTX-2B rank 64, 5280 tokens", functools.partial(_ltx, Video(121, 704, 480), 64), 16),
        ("Llama-3-8B rank 16, 2 x 2048", functools.partial(_llama, 2, 2048, 16, False), 16),
        ("Llama-3-8B rank 16, 2 x 2048, fp32 logits", functools.partial(_llama, 2, 2048, 16, True), 16),
        ("Llama-3-8B rank 16, 3 x 1536", functools.partial(_llama, 3, 1536, 16, False), 18),
        ("Llama-3-8B all weights, 2 x 2048", functools.partial(_llama, 2, 2048, 0, False), 20),
    ]
    for name, prepare, gigabytes in workloads:
        yield Case(f"fine-tuning {name}", prepare, gigabytes)
