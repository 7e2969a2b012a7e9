"""Runs generate() on a patched model beside its stock twins, all made to write the same text."""

import contextlib
import copy
import inspect

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.accuracy import assert_model_accurate
from tests.gpu_checks import gpu_half
from tests.models.subjects import Llama, assert_matches, mark_of

STEPS = 8  # after the prompt's own token


def script(input_ids, scores):
    """Scores that depend on the text alone: rounding then cannot send two models different ways."""
    seeds = input_ids.sum(1, keepdim=True) % 1000 + 3
    tokens = torch.arange(scores.shape[1], device=scores.device)
    return seeds * (tokens + 7) * 7919 % 1009 / 100


def kept(model):
    return mark_of(model).kept(model, None)


def kept_step(model):
    return next((step for step, _ in kept(model).graph_cache._kept), None)


def cache_name(model):
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


def prompt_of(device, batch=2, length=11, vocabulary=256):
    return torch.randint(1, vocabulary, (batch, length), generator=torch.Generator().manual_seed(1)).to(
        device
    )


def left_padding(prompt):
    starts = 3 * torch.arange(1, len(prompt) + 1, device=prompt.device)[:, None] % (prompt.shape[1] - 1)
    return (torch.arange(prompt.shape[1], device=prompt.device) >= starts).long()


def generate(model, prompt=None, processors=(), **options):
    """Returns the output, and every step's logits as a processor saw them."""
    logits = []

    def recording(input_ids, scores):
        logits.append(scores.masked_fill(scores.isneginf(), 0))  # banned by an earlier processor
        return script(input_ids, scores)

    prompt = prompt_of(model.device) if prompt is None else prompt
    defaults = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": STEPS + 1, "pad_token_id": 0}
    torch.manual_seed(0)
    output = model.generate(prompt, logits_processor=[recording, *processors], **{**defaults, **options})
    return output, torch.stack(logits)


class Twins:
    """In fp32 on the CPU, where the smallest slip shows, and in 16 bits on a GPU."""

    def __init__(self, k, device, model=None, dtype=None, **config):
        dtype = dtype or (torch.float32 if device == "cpu" else gpu_half())
        self.stock = Llama(**config).build(device, dtype) if model is None else model
        self.ours, self.exact = copy.deepcopy(self.stock), copy.deepcopy(self.stock).float()
        self.report = k.patch(self.ours, strict=True)
        (self.latest,) = self.report.generation
        self.models = (self.ours, self.stock, self.exact)

    def quantize(self, config, wanted=lambda name: "layers" in name):
        """By torchao. The fp32 twin gets the values that this gives."""
        torchao = pytest.importorskip("torchao.quantization")
        for model in (self.ours, self.stock):
            torchao.quantize_(
                model,
                getattr(torchao, config)(set_inductor_config=False),
                lambda layer, name: type(layer) is torch.nn.Linear and "lora" not in name and wanted(name),
            )
        for exact, stored in zip(self.exact.parameters(), self.stock.parameters(), strict=True):
            if type(stored) is not torch.nn.Parameter:
                exact.data = stored.dequantize(torch.float32)

    def compare(self, run):
        """`run(model)` returns what `generate` does. This returns our output and the stock one."""
        (ours, logits), (stock, stock_logits), (_, exact_logits) = map(run, self.models)
        assert torch.equal(*(getattr(each, "sequences", each) for each in (ours, stock)))
        self.assert_accurate(logits, stock_logits, exact_logits)
        return ours, stock

    def assert_accurate(self, ours, stock, exact):
        if self.stock.dtype == torch.float32:
            assert_matches(ours, stock)
        else:
            assert_model_accurate(ours, stock, exact)

    def check(self, *args, **options):
        return self.compare(lambda model: generate(model, *args, **options))

    def assert_fast(self, steps=STEPS):
        assert (self.latest.reason, self.latest.fused_steps) == (None, steps)
        if self.ours.device.type == "cuda" or CpuGraph.is_installed:
            assert self.latest.replayed_steps >= 0.9 * steps - 1

    def assert_ordinary(self, reason, after=0):
        assert reason in self.latest.reason
        assert self.latest.fused_steps == after
        assert reason in str(self.report)


class CpuGraph(TorchDispatchMode):
    """Stands for a CUDA graph: a replay repeats the recorded ops on the recorded memory."""

    is_installed = False

    @classmethod
    def record(cls, launch, device, rehearses):
        with cls() as graph:
            graph.ops = []
            graph.result = launch()
        return graph.result, graph

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.ops.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        for function, args, kwargs, result in self.ops:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                old.copy_(new)
        return self.result


class _CpuStream:
    def __init__(self, *args, **kwargs):
        pass

    def wait_stream(self, other):
        pass


def replay_on_the_cpu(k, monkeypatch):
    graphs = k.runtime.graphs
    monkeypatch.setattr(graphs, "can_replay", lambda device: True)
    monkeypatch.setattr(graphs, "_record", CpuGraph.record)
    monkeypatch.setattr(graphs, "Graph", CpuGraph)
    monkeypatch.setattr(graphs, "_early_stream", _CpuStream)
    monkeypatch.setattr(CpuGraph, "is_installed", True)
    monkeypatch.setattr(torch.cuda, "current_stream", _CpuStream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
