"""`generate()` at true sizes with random bf16 weights, prefill counted, beside the compiled static cache.

A "step" is our call less its prefill, for each further token. "copy" is to our call as the time to read the
weights once, at a copy's bandwidth, is to our step.
"""

from __future__ import annotations

import copy
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .case import Case, Result, Setting, relative_error, require_close
from .contenders import sharing_weights
from .timing import alternate, wall_timer

PROMPT_TOKENS, NEW_TOKENS = 512, 128
ROUNDS = 3
CHECKED_SAMPLES = 2  # the logits of a large batch would not fit
COPIED_BYTES, COPIES = 2**30, 20
# With Llama-3.2-1B's widths and four layers, these are timed beside their compiled selves.
DECODERS = ("gemma2", "gemma3_text", "phi3", "smollm3", "granite", "olmo2", "olmo3", "ministral")


class Workload(NamedTuple):
    size: str
    batch: int = 1
    family: str = "llama"
    form: str = ""  # "static", "lora" or "int8"
    # Or "compiled", which takes minutes to prepare, or "bf16" for our own call on the bare model.
    peer: str = "copy"
    layers: int | None = None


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


def _checked_text(stock: Any, generate: Callable[..., Any]) -> Tensor:
    """Every step's logits must be as close to the fp32 model's as one pass of the stock model is."""
    logits = []

    def note(_: Tensor, scores: Tensor) -> Tensor:
        logits.append(scores[-CHECKED_SAMPLES:].clone())
        return scores

    text = generate(logits_processor=[note])
    wide = {id(each): nn.Parameter(each.dequantize().float(), False) for each in stock.parameters()}
    plain, exact = (
        model(text[-CHECKED_SAMPLES:, :-1], use_cache=False, logits_to_keep=len(logits)).logits
        for model in (stock, copy.deepcopy(stock, wide))
    )
    require_close(torch.stack(logits, dim=1), exact, 1.25 * relative_error(plain, exact))
    return text


def _in_form(model: Any, form: str) -> Any:
    twin = sharing_weights(model)
    if form == "lora":
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        return get_peft_model(twin, config).get_base_model().eval()
    if form == "int8":
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(twin, Int8WeightOnlyConfig(set_inductor_config=False))
    return twin


@functools.lru_cache(maxsize=1)
def _bare_model(size: str, family: str, layers: int | None, device: str) -> Any:
    """Cases that follow each other share it."""
    from tools.random_models import causal_lm  # slow to import, and the op benchmarks do without

    return causal_lm(
        size, device, torch.bfloat16, family, **({"num_hidden_layers": layers} if layers else {})
    )


def _generation(work: Workload, setting: Setting) -> Callable[[], Result]:
    bare = _bare_model("tiny" if setting.tiny else work.size, work.family, work.layers, setting.device)
    stock = _in_form(bare, work.form)
    patched, peer = sharing_weights(stock), sharing_weights(bare) if work.peer == "bf16" else stock
    (latest,) = setting.kernels.patch(patched, strict=True).generation
    if work.peer == "bf16":
        setting.kernels.patch(peer, strict=True)
    prompt_tokens, new_tokens = (16, 4) if setting.tiny else (PROMPT_TOKENS, NEW_TOKENS)
    prompt = torch.randint(stock.config.vocab_size, (work.batch, prompt_tokens), device=setting.device)

    def call(model: Any, is_static: bool) -> functools.partial[Any]:
        """With a static cache, stock transformers compiles the step, on a GPU."""
        options = {
            "max_new_tokens": new_tokens,
            "do_sample": False,
            "cache_implementation": "static" if is_static else None,
        }
        return functools.partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), **options)

    calls = {"ours": call(patched, work.form == "static")}
    if work.peer != "copy":
        calls[work.peer] = call(peer, work.peer == "compiled")
        calls[work.peer]()

    def measure() -> Result:
        timers = {name: wall_timer(each, setting.device) for name, each in calls.items()}
        first_call = timers["ours"]()
        text = _checked_text(stock, calls["ours"])
        if text.shape[1] != prompt_tokens + new_tokens or not torch.equal(calls["ours"](), text):
            raise AssertionError("the call that is timed does not write the text that was checked")
        if latest.reason or not (setting.tiny or latest.replayed_steps):
            raise AssertionError(str(latest))

        timers["prefill"] = wall_timer(functools.partial(calls["ours"], max_new_tokens=1), setting.device)
        seconds, spread = alternate(timers, ROUNDS)
        seconds["step"] = max(seconds["ours"] - seconds.pop("prefill"), 1e-9) / (new_tokens - 1)
        seconds["copy"] = seconds["ours"] * _weight_bytes(bare) / _copy_bandwidth(setting) / seconds["step"]
        ceiling, extra = None if work.form == "int8" else "copy", first_call - seconds["ours"]
        return Result(
            seconds, (work.peer,), spread, ceiling, tokens=work.batch * new_tokens, first_call_extra=extra
        )

    return measure


def cases() -> Iterator[Case]:
    workloads = [
        ("Llama-3-8B batch 1", Workload("8b", peer="compiled"), 20),
        ("Llama-3-8B batch 8", Workload("8b", 8, peer="compiled"), 24),
        *((f"Llama-3-8B batch {batch}", Workload("8b", batch), 34) for batch in (17, 32, 48, 64)),
        ("Llama-3-8B static cache", Workload("8b", form="static"), 20),
        ("Llama-3-8B rank-16 LoRA", Workload("8b", form="lora"), 20),
        ("Llama-3.2-1B batch 1", Workload("1b", peer="compiled"), 7),
        ("Gemma 3 4B", Workload("4b", family="gemma3_text"), 12),
        ("Qwen3 0.6B", Workload("0.6b", family="qwen3"), 5),
        *(
            (f"{name}, 4 layers", Workload("1b", family=name, peer="compiled", layers=4), 5)
            for name in DECODERS
        ),
    ]
    if importlib.util.find_spec("torchao"):
        workloads.append(("Llama-3-8B INT8 weights", Workload("8b", form="int8", peer="bf16"), 32))
    for label, work, gigabytes in workloads:
        yield Case(f"generate {label}", functools.partial(_generation, work), gigabytes)
