"""`generate()` at true sizes with random bf16 weights, prefill counted, beside the compiled static cache."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .case import Case, Result, Setting, relative_error
from .contenders import sharing_weights
from .timing import alternate, wall_timer

PROMPT_TOKENS, NEW_TOKENS = 512, 128
ROUNDS = 3
COPIED_BYTES, COPIES = 2**30, 20


def _weight_bytes(model: Any) -> int:
    """What a step reads: all but the embedding, unless that is the head too."""
    parts = (model.model.layers, model.model.norm, model.lm_head)
    return sum(parameter.nbytes for part in parts for parameter in part.parameters())


def _copy_bandwidth(setting: Setting) -> float:
    """Bytes read and written a second."""
    source = torch.randn((2**16 if setting.tiny else COPIED_BYTES) // 4, device=setting.device)
    target = torch.empty_like(source)
    timer = wall_timer(lambda: [target.copy_(source) for _ in range(COPIES)], setting.device)
    return 2 * COPIES * source.nbytes / min(timer() for _ in range(ROUNDS))


def _text_and_error(stock: Any, generate: Callable[..., Any]) -> tuple[Tensor, float]:
    """The error of every step's logits, against one pass of the stock model over the same text."""
    output = generate(return_dict_in_generate=True, output_logits=True)
    expected = stock(output.sequences[:, :-1], use_cache=False, logits_to_keep=len(output.logits)).logits
    return output.sequences, relative_error(torch.stack(output.logits, dim=1), expected)


def _generation(size: str, batch: int, setting: Setting) -> Callable[[], Result]:
    from tools.random_models import causal_lm  # slow to import, and the op benchmarks do without

    stock = causal_lm("tiny" if setting.tiny else size, setting.device, torch.bfloat16)
    patched = sharing_weights(stock)
    (latest,) = setting.kernels.patch(patched, strict=True).generation
    prompt_tokens, new_tokens = (16, 4) if setting.tiny else (PROMPT_TOKENS, NEW_TOKENS)
    prompt = torch.randint(stock.config.vocab_size, (batch, prompt_tokens), device=setting.device)
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": new_tokens, "do_sample": False}
    calls = {
        "ours": functools.partial(patched.generate, prompt, **options),
        # With this cache transformers compiles the step, on a GPU.
        "compiled": functools.partial(stock.generate, prompt, cache_implementation="static", **options),
    }
    _, peer_error = _text_and_error(stock, calls["compiled"])

    def measure() -> Result:
        timers = {name: wall_timer(call, setting.device) for name, call in calls.items()}
        first_call = timers["ours"]()
        text, error = _text_and_error(stock, calls["ours"])
        # A deep random model amplifies rounding, so the yardstick is how far the peer moves the result.
        if not error <= 2 * max(peer_error, 2**-6):
            raise AssertionError(f"wrong logits: relative error {error:.3g}, the peer's {peer_error:.3g}")
        if text.shape[1] != prompt_tokens + new_tokens or not torch.equal(calls["ours"](), text):
            raise AssertionError("the call that is timed does not write the text that was checked")
        if latest.reason or not (setting.tiny or latest.replayed_steps):
            raise AssertionError(str(latest))

        seconds, spread = alternate(timers, ROUNDS)
        seconds["copy"] = new_tokens * _weight_bytes(stock) / _copy_bandwidth(setting)
        extra = first_call - seconds["ours"]
        return Result(
            seconds, ("compiled",), spread, "copy", tokens=batch * new_tokens, first_call_extra=extra
        )

    return measure


def cases() -> Iterator[Case]:
    for label, size, batch, gigabytes in [
        ("Llama-3-8B", "8b", 1, 20),
        ("Llama-3-8B", "8b", 8, 24),
        ("Llama-3.2-1B", "1b", 1, 7),
    ]:
        yield Case(f"generate {label} batch {batch}", functools.partial(_generation, size, batch), gigabytes)
