"""Whole models at their true sizes with random bf16 weights: patched, beside eager and torch.compile."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .case import Case, Result, Setting, relative_error, require_close
from .timing import alternate, wall_timer


class Video(NamedTuple):
    frames: int
    width: int = 768
    height: int = 512
    per_token: bool = False  # timesteps, as in image-to-video


def _sharing_weights(model: nn.Module) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _peak_bytes(call: Callable[[], object]) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def _compare(
    setting: Setting, eager: nn.Module, compiled: Any, run: Callable[[Any], Tensor]
) -> Callable[[], Result]:
    ours = _sharing_weights(eager)
    setting.kernels.patch(ours, strict=True)
    models = {"ours": ours, "compiled": compiled, "eager": eager}
    calls = {name: functools.partial(run, model) for name, model in models.items()}
    # A deep random model amplifies rounding, so the yardstick is how far torch.compile moves the result.
    expected = calls["eager"]()
    require_close(calls["ours"](), expected, 2 * max(relative_error(calls["compiled"](), expected), 2**-6))

    def measure() -> Result:
        seconds, spread = alternate(
            {name: wall_timer(call, setting.device) for name, call in calls.items()}, 8
        )
        peaks = {} if setting.tiny else {name: _peak_bytes(call) for name, call in calls.items()}
        return Result(seconds, ("compiled",), spread, peak_bytes=peaks)

    return measure


def ltx_step_inputs(model: Any, video: Video) -> dict[str, Any]:
    """One guided step: a batch of two, and 128 text tokens of which some are padding."""
    options = {"device": model.device, "dtype": model.dtype}
    grid = {
        "num_frames": (video.frames - 1) // 8 + 1,
        "height": video.height // 32,
        "width": video.width // 32,
    }
    tokens = grid["num_frames"] * grid["height"] * grid["width"]
    lengths = torch.tensor([[24], [96]], device=model.device)
    return {
        "hidden_states": torch.randn(2, tokens, model.config.in_channels, **options),
        "encoder_hidden_states": torch.randn(2, 128, model.config.caption_channels, **options),
        "encoder_attention_mask": torch.arange(128, device=model.device) < lengths,
        "timestep": 1000 * torch.rand((2, tokens) if video.per_token else 2, device=model.device),
        "rope_interpolation_scale": (8 / 25, 32, 32),
        **grid,
    }


def _ltx_step(size: str, video: Video, setting: Setting) -> Callable[[], Result]:
    from tools.random_models import ltx_transformer  # slow to import, and the op benchmarks do without

    eager = ltx_transformer("tiny" if setting.tiny else size, setting.device, torch.bfloat16)
    inputs = ltx_step_inputs(eager, video._replace(width=64, height=32) if setting.tiny else video)
    compiled = _sharing_weights(eager)
    compiled.compile_repeated_blocks(fullgraph=True, dynamic=False, disable=setting.tiny)
    return _compare(setting, eager, compiled, lambda model: model(**inputs).sample)


def _llama_prefill(tokens: int, setting: Setting) -> Callable[[], Result]:
    from tools.random_models import causal_lm

    eager = causal_lm("tiny" if setting.tiny else "8b", setting.device, torch.bfloat16)
    prompt = torch.randint(
        eager.config.vocab_size, (1, 16 if setting.tiny else tokens), device=setting.device
    )
    # Compiled whole, the model makes a dense causal mask and is no faster than eager. Compiled by layer,
    # it is the stronger peer; with a cache, each layer would compile anew.
    compiled = _sharing_weights(eager)
    for part in (*compiled.model.layers, compiled.model.norm):
        part.compile(fullgraph=True, dynamic=False, disable=setting.tiny)
    return _compare(setting, eager, compiled, lambda model: model(prompt, use_cache=False).logits)


def cases() -> Iterator[Case]:
    for label, video in [
        ("49 frames", Video(49)),
        ("161 frames", Video(161)),
        ("161 frames per-token", Video(161, per_token=True)),
        ("704x480 121 frames", Video(121, 704, 480)),
    ]:
        yield Case(f"model LTX-2B step {label}", functools.partial(_ltx_step, "2b", video), heavy=True)
    for tokens in (4096, 1000):
        yield Case(
            f"model Llama-3-8B prefill {tokens}", functools.partial(_llama_prefill, tokens), heavy=True
        )
