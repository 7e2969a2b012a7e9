"""How far 8 bits move a model from its fp32 self, beside what bf16 does. It needs no GPU."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import AutoModelForCausalLM, AutoTokenizer

from tools import dinov2
from tools.local import load_kernels
from tools.random_models import LTX_SIZES, ltx_transformer

from .case import relative_error
from .models import Video, ltx_step_inputs

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 4096
MODES: list[dict[str, Any]] = [{"fp8": True}, {"int8": "linear"}, {"int8": True}]


def _cast_parameters(model: Any, dtype: torch.dtype) -> Any:
    """Buffers stay fp32, as from_pretrained leaves the rotary frequencies."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def _results(kernels: ModuleType, model: Any, run: Callable[[Any], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Of one set of bf16 weights; fp32 comes first."""
    yield "fp32", run(_cast_parameters(model, torch.float32))
    yield "bf16, stock", run(_cast_parameters(model, torch.bfloat16))
    for mode in MODES:
        kernels.patch(model, **mode)
        yield ", ".join(f"{name}={value!r}" for name, value in mode.items()), run(model)


def language_model(kernels: ModuleType, device: str, passages: int) -> None:
    kernels.dispatch.rules.MIN_INT8_KEYS = TOKENS // 2  # to show the error of what only longer texts take
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.bfloat16).to(device)
    texts = sorted(topics.values(), key=len)[-passages:]
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    tokens = tokenizer(
        texts, max_length=TOKENS // passages, truncation=True, return_tensors="pt"
    ).input_ids.to(device)
    print(f"{CHECKPOINT} on {passages} x {tokens.shape[1]} tokens of Python's language reference")
    exact = None
    for name, logits in _results(kernels, model, lambda model: model(tokens).logits.float()):
        exact = logits if exact is None else exact
        agreement = (logits.argmax(-1) == exact.argmax(-1)).float().mean()
        perplexity = cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).exp()
        print(
            f"  {name:<15} logit error {relative_error(logits, exact):.2%}, "
            f"top-1 agreement {agreement:.1%}, perplexity {perplexity:.2f}",
            flush=True,
        )


def vision_attention(kernels: ModuleType, device: str) -> None:
    errors = []
    for layer in dinov2.attention_inputs():
        heads = [each.to(device) for each in layer]
        q, k, v = (each.float().transpose(1, 2) for each in heads)
        exact = scaled_dot_product_attention(q, k, v).transpose(1, 2)
        errors.append(relative_error(kernels.attention(*heads, int8=True), exact))
    print(f"{dinov2.CHECKPOINT}, attention in 8 bits, layer by layer:", *(f"{each:.2%}" for each in errors))
    print(f"  mean {statistics.mean(errors):.2%}, worst {max(errors):.2%}")


def video_step(kernels: ModuleType, device: str, size: str) -> None:
    model = ltx_transformer(size, device, torch.bfloat16)
    torch.manual_seed(0)
    inputs = ltx_step_inputs(model, Video(9 if size == "tiny" else 49))

    def run(model: Any) -> Tensor:
        states = {name: inputs[name].to(model.dtype) for name in ("hidden_states", "encoder_hidden_states")}
        return model(**{**inputs, **states}).sample

    print(f"LTX {size} with random weights, one step of {inputs['hidden_states'].shape[1]} tokens")
    results = _results(kernels, model, run)
    exact = next(results)[1]
    for name, sample in results:
        print(f"  {name:<15} error {relative_error(sample, exact):.2%}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument(
        "model", choices=["smollm2", "smollm2-long", "dinov2", *(f"ltx-{size}" for size in LTX_SIZES)]
    )
    model = parser.parse_args().model
    kernels, device = load_kernels(), "cuda" if torch.cuda.is_available() else "cpu"
    print("The CUDA kernels run." if device == "cuda" else "No GPU: the reference runs.")
    if model.startswith("smollm2"):
        language_model(kernels, device, passages=1 if model.endswith("long") else 8)
    elif model == "dinov2":
        vision_attention(kernels, device)
    else:
        video_step(kernels, device, model.removeprefix("ltx-"))


if __name__ == "__main__":
    main()
