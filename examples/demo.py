"""Patches a language model and an LTX-Video pipeline, and compares each with the stock one."""

import argparse
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from examples import options
from examples.checkpoints import CheckpointError, find_checkpoint
from examples.language_model import DEFAULT_MODEL, LanguageModel
from examples.runtime import GIB, Runtime, choose_runtime, duration, load_kernels, show

PROMPT = "What is a GPU? Answer in one sentence."
DENOISING_STEPS = 2
MEMORY_FOR_LTX_2B = 12 * GIB  # 8 for the weights in fp32, and room for the activations
LINE_WIDTH = 100
FP32_ROUNDING = 1e-4  # With --dtype float32 the stock model's error is zero.
ERROR_MARGIN = 1.25  # The results match if the patched model's error is at most this times the stock one's.

Work = dict[str, tuple[Callable[[], object], int]]  # by the label of its row: a call, and its steps


class Workload(NamedTuple):
    fallback_llm: str  # the size of the random model that stands in for the checkpoint
    reply_tokens: int
    prefill_tokens: int
    decode_tokens: int
    ltx: str
    frames: int
    height: int
    width: int
    repeats: int


FULL = Workload("135m", 48, 4096, 16, "2b", frames=49, height=512, width=704, repeats=5)
# Many CPUs multiply 16-bit matrices slowly.
SMALL = Workload("135m", 40, 8, 4, "tiny", frames=17, height=256, width=352, repeats=3)
QUICK = Workload("tiny", 8, 8, 2, "tiny", frames=9, height=64, width=96, repeats=3)


class Measured(NamedTuple):
    output: Tensor
    seconds: dict[str, float]  # by the label of its row; empty with no GPU


def choose_workload(runtime: Runtime, quick: bool) -> Workload:
    if quick:
        return QUICK
    if runtime.on_gpu and torch.cuda.mem_get_info(runtime.device)[0] >= MEMORY_FOR_LTX_2B:
        return FULL
    return SMALL


def heading(title: str) -> None:
    print(f"\n{title}\n{'=' * len(title)}", flush=True)


def show_wrapped(label: str, text: str) -> None:
    for line in textwrap.wrap(text, LINE_WIDTH - 13, break_on_hyphens=False) or [""]:
        show(label, line)
        label = ""


def relative_l2(output: Tensor, exact: Tensor) -> float:
    return float((output.double() - exact.double()).norm() / exact.double().norm())


def time_on_gpu(runtime: Runtime, repeats: int, work: Work) -> dict[str, float]:
    """Seconds per step. A CPU runs no kernel, so it is not timed."""
    if not runtime.on_gpu:
        return {}
    return {label: runtime.median_seconds(call, repeats) / steps for label, (call, steps) in work.items()}


def show_comparison(what: str, stock: Measured, patched: Measured, exact: Tensor) -> None:
    errors = [relative_l2(each.output, exact) for each in (stock, patched)]
    rows = [
        ("", "stock", "patched", "speed-up" if stock.seconds else ""),
        (f"error of the {what} against fp32", f"{errors[0]:.2e}", f"{errors[1]:.2e}", ""),
    ]
    for label, before in stock.seconds.items():
        after = patched.seconds[label]
        rows.append((label, duration(before), duration(after), f"{before / after:.2f}x"))
    print()
    for label, *cells in rows:
        print(f"  {label:<36}{''.join(f'{cell:>12}' for cell in cells)}".rstrip(), flush=True)
    if errors[1] <= max(ERROR_MARGIN * errors[0], FP32_ROUNDING):
        print(f"\nThe {what} match: the patched model is about as close to fp32 as the stock one, or closer.")
    else:
        print(f"\nThe {what} DIFFER: the patched model is further from fp32 than the stock one.")


def load_language_model(name: str | None, runtime: Runtime, workload: Workload) -> LanguageModel:
    try:
        checkpoint = find_checkpoint(name or DEFAULT_MODEL, "config.json")
        show_wrapped("Model", checkpoint.description)
        return LanguageModel.pretrained(checkpoint, runtime)
    except CheckpointError as error:
        if name:
            raise
        show_wrapped("Note", error.problem)
    show("Model", f"Llama {workload.fallback_llm} with random weights: replies are meaningless token ids")
    return LanguageModel.random(workload.fallback_llm, runtime)


def compare_language_model(
    kernels: ModuleType, llm: LanguageModel, runtime: Runtime, workload: Workload
) -> None:
    model, prompt = llm.model, llm.encode(PROMPT)
    prefill_tokens = min(workload.prefill_tokens, model.config.max_position_embeddings)
    long_prompt = prompt.repeat(1, prefill_tokens)[:, :prefill_tokens]

    def reply(label: str) -> list[int]:
        (tokens,) = llm.generate(prompt, max_new_tokens=workload.reply_tokens)
        show_wrapped(label, llm.decode(tokens) + (" ..." if len(tokens) == workload.reply_tokens else ""))
        return tokens

    def prefill() -> None:
        model(long_prompt, logits_to_keep=1)

    def decode() -> None:
        llm.generate(prompt[:, :1], max_new_tokens=workload.decode_tokens, eos_token_id=None)

    def measure(text: Tensor) -> Measured:
        work: Work = {
            f"prefill of {prefill_tokens:,} tokens": (prefill, 1),
            "generation, per token": (decode, workload.decode_tokens),
        }
        seconds = time_on_gpu(runtime, workload.repeats, work)
        return Measured(model(text).logits, seconds)

    show("Prompt", PROMPT)
    stock_reply = reply("Stock")
    # All three models score the same text, so that one different word cannot pass for a large error.
    text = torch.cat([prompt, prompt.new_tensor([stock_reply])], dim=1)
    stock = measure(text)

    report = kernels.patch(model)
    if reply("Patched") != stock_reply:
        show("Note", "a difference in rounding can tip a near tie between two words; see the errors below")
    print(f"\n{report}", flush=True)
    patched = measure(text)

    kernels.unpatch(model)
    show_comparison("logits", stock, patched, model.float()(text).logits)


def compare_ltx_video(kernels: ModuleType, runtime: Runtime, workload: Workload) -> None:
    from tools.random_models import ltx_pipeline, prompt_embeddings

    size = "at the true 2B size" if workload.ltx == "2b" else "shrunk to a tiny size"
    show("Model", f"LTX-Video {size}, with random weights: it draws no picture")
    show("Video", f"{workload.frames} frames of {workload.width} x {workload.height}, with guidance")
    pipe = ltx_pipeline(workload.ltx, runtime.device, runtime.dtype)
    pipe.set_progress_bar_config(disable=True)
    prompt: dict[str, Any] = prompt_embeddings(pipe)

    def denoise() -> Tensor:
        return pipe(
            **prompt,
            num_frames=workload.frames,
            height=workload.height,
            width=workload.width,
            num_inference_steps=DENOISING_STEPS,
            generator=torch.Generator(runtime.device).manual_seed(0),
            output_type="latent",
        ).frames

    def measure() -> Measured:
        seconds = time_on_gpu(runtime, workload.repeats, {"denoising, per step": (denoise, DENOISING_STEPS)})
        return Measured(denoise(), seconds)

    stock = measure()
    print(f"\n{kernels.patch(pipe)}", flush=True)
    patched = measure()

    kernels.unpatch(pipe)
    pipe.transformer.float()
    prompt.update({name: value.float() for name, value in prompt.items() if value.is_floating_point()})
    show_comparison("latents", stock, patched, denoise())


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        help=f"the language model, a Hub repo id or a folder (default: {DEFAULT_MODEL}, "
        "or random weights if that cannot be had)",
    )
    parser.add_argument("--quick", action="store_true", help="the smallest sizes: a check that it all runs")
    options.add_runtime_flags(parser, cpu_dtype="bfloat16")
    return parser


@torch.no_grad()
def main(args: argparse.Namespace) -> None:
    runtime = choose_runtime(args)
    workload = choose_workload(runtime, args.quick)
    kernels = load_kernels(args.kernels_repo)
    heading("ltx-kernels")
    show("Kernels", f"{args.kernels_repo or 'the local build'}, loaded through get_kernel")
    show("Device", runtime)

    from transformers.utils import logging

    # Its bar for loading weights would break up the page, and the default model is a small download.
    if args.model is None:
        logging.disable_progress_bar()
    heading("Text")
    compare_language_model(kernels, load_language_model(args.model, runtime, workload), runtime, workload)
    heading("Video")
    compare_ltx_video(kernels, runtime, workload)

    heading("Notes")
    print("Errors are relative L2 distances from the stock model run in fp32.")
    if runtime.on_gpu:
        print(f"Times are warm, synchronised medians of {workload.repeats} runs, without torch.compile.")
    else:
        print("No GPU was used: the PyTorch reference ran, not the CUDA kernels, so nothing was timed.")
    print("Next: examples/generate_text.py --help, examples/generate_video.py --help, make bench")


if __name__ == "__main__":
    options.run(make_parser(), main)
