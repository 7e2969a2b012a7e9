"""200 steps of a LoRA on SmolLM2's real layers: the patched run is as close to stock as the math backend is.

Training is chaotic, and one seed's distance varies sixfold, so it takes many. Each run is a CUDA graph.
"""

import copy
import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import masking_utils

from tests.gpu_checks import is_hopper
from tests.models.smollm2 import language_model_of_slice
from tests.models.subjects import OurOps, patched_copy

STEPS, BATCH, TOKENS = 200, 8, 128


class Run:
    def __init__(self, model, backend, batches):
        self.model, self.batches, self.losses = model, batches, torch.zeros(STEPS, device="cuda")
        self.index = batches.new_zeros(1)
        trained = [each for each in model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, lr=3e-4, fused=True, capturable=True)
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with sdpa_kernel(backend):
            with torch.cuda.stream(self.stream), OurOps() as self.ops:
                self.step()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.step()

    def step(self):
        (batch,) = self.batches.index_select(0, self.index)
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            loss = self.model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        self.optimizer.step(), self.optimizer.zero_grad()
        self.losses.index_copy_(0, self.index, loss.detach()[None])
        self.index += 1

    def start_from(self, model):
        self.model.load_state_dict(model.state_dict())
        for each in (
            self.index,
            *(each for state in self.optimizer.state.values() for each in state.values()),
        ):
            each.zero_()


@torch.no_grad()
def draw(seed, model, batches):
    """The downs, the head, and windows of the recorded text. The ups start at zero."""
    torch.manual_seed(seed)
    for name, each in model.named_parameters():
        if "lora_A" in name:
            torch.nn.init.kaiming_uniform_(each, a=math.sqrt(5))
        if "lm_head" in name:
            each.copy_(0.05 * torch.randn_like(each))
    vocabulary = model.config.vocab_size
    batches.copy_((torch.randint(vocabulary, (STEPS, BATCH, 1)) + torch.arange(TOKENS)) % vocabulary)


def losses_of(runs, model, batches, seeds):
    """`[run, seed, step]`. The runs share the card, which one alone would leave mostly idle."""
    by_seed = []
    for seed in range(seeds):
        draw(seed, model, batches)
        for run in runs:
            run.start_from(model)
        torch.cuda.synchronize()
        for run in runs * STEPS:
            with torch.cuda.stream(run.stream):
                run.graph.replay()
        torch.cuda.synchronize()
        by_seed.append(torch.stack([run.losses for run in runs]))
    return torch.stack(by_seed, dim=1)


@pytest.mark.gpu
@pytest.mark.parametrize("seeds", [20, pytest.param(128, marks=pytest.mark.slow)])
def test_the_patched_run_is_as_close_as_the_math_backend(k, monkeypatch, seeds):
    if not is_hopper():
        pytest.skip("needs a Hopper GPU")
    # In a capture, transformers would make a dense mask, which an ordinary step does not have.
    monkeypatch.setattr(masking_utils, "is_tracing", lambda *_: False)
    monkeypatch.setattr(masking_utils, "find_packed_sequence_indices", lambda *_: None)
    base = language_model_of_slice("cuda", torch.bfloat16)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear")).train()
    batches = torch.zeros(STEPS, BATCH, TOKENS, dtype=torch.int64, device="cuda")
    backends = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH
    runs = [Run(copy.deepcopy(model), each, batches) for each in backends]
    runs.append(Run(patched_copy(k, model), SDPBackend.CUDNN_ATTENTION, batches))
    names = "attention", "lora_linear", "lora_linear_backward", "cross_entropy"
    assert [runs[-1].ops.counts[name] for name in names] == [2, 8, 8, 1]

    losses = losses_of(runs, model, batches, seeds)
    assert (losses[..., -10:].mean(-1) < losses[..., 0] / 2).all()
    distances = (losses[1:] - losses[0]).abs().mean(-1)
    for name, each in zip(("flash", "math", "patched"), distances, strict=True):
        print(f"{name}: mean {each.mean():.6f} +- {each.std() / seeds**0.5:.6f}, median {each.median():.6f}")
    _, by_math, patched = distances
    further = (patched > by_math).sum()
    print(f"patched is further than math in {further} of {seeds} seeds")
    assert further <= seeds / 2 + math.sqrt(seeds)  # a sign test: two standard deviations of a fair coin
