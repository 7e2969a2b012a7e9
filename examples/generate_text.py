"""Streams text from a Llama, Mistral or Qwen model, and reports the speed and the peak memory."""

import argparse
import inspect
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from examples import options
from examples.checkpoints import find_checkpoint
from examples.language_model import DEFAULT_MODEL, LanguageModel
from examples.options import UsageError, number
from examples.runtime import (
    Runtime,
    advice_if_out_of_memory,
    choose_runtime,
    duration,
    load_kernels,
    show,
    show_setup,
)

DEFAULT_PROMPT = "Explain in a few sentences why the sky is blue."


class Streamer:
    """Prints a batch's first reply as it grows. transformers' own streamer refuses batches."""

    def __init__(self, llm: LanguageModel) -> None:
        self.llm = llm
        self.tokens: list[int] = []
        self.printed = 0
        self.first_token_time = 0.0

    def put(self, tokens: Tensor) -> None:
        if tokens.dim() == 2:  # the prompts
            return
        if not self.tokens:
            self.first_token_time = time.perf_counter()
        self.tokens.append(int(tokens[0]))
        # A character that spans tokens decodes as U+FFFD until its last one comes.
        text = self.llm.decode(self.tokens).rstrip("\ufffd")
        print(text[self.printed :], end="", flush=True)
        self.printed = max(self.printed, len(text))

    def end(self) -> None:
        print(self.llm.decode(self.tokens)[self.printed :], flush=True)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    options.add_model_flags(parser, DEFAULT_MODEL, ("tiny", "135m", "1b", "8b"))
    text = parser.add_argument_group("text")
    text.add_argument("--prompt", default=DEFAULT_PROMPT, help="default: %(default)s")
    text.add_argument("--max-new-tokens", type=number(int, 1), default=128, help="default: %(default)s")
    text.add_argument(
        "--temperature", type=number(float, 0), default=0.0, help="0 is greedy (default: %(default)s)"
    )
    options.add_seed_flag(text)
    options.add_benchmark_flags(parser)
    options.add_runtime_flags(parser, cpu_dtype="float32")
    return parser


def load_model(args: argparse.Namespace, runtime: Runtime) -> LanguageModel:
    if args.random_weights:
        show("Model", f"Llama {args.random_weights} with random weights: the reply is meaningless token ids")
        return LanguageModel.random(args.random_weights, runtime)
    checkpoint = find_checkpoint(args.model, "config.json")
    show("Model", checkpoint.description)
    return LanguageModel.pretrained(checkpoint, runtime)


def check_context(model: Any, prompt_tokens: int, new_tokens: int) -> None:
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit is not None and prompt_tokens + new_tokens > limit:
        raise UsageError(
            "--prompt" if prompt_tokens >= limit else "--max-new-tokens",
            f"{prompt_tokens} prompt tokens and {new_tokens} new ones exceed the model's context of {limit}",
        )


def generate_and_report(
    llm: LanguageModel, prompts: Tensor, args: argparse.Namespace, runtime: Runtime
) -> None:
    from transformers import CompileConfig, StaticCache

    settings: dict[str, Any] = {"max_new_tokens": args.max_new_tokens}
    if args.temperature > 0:
        settings.update(do_sample=True, temperature=args.temperature)
    cache = None
    if args.compile:
        # `generate` compiles its decoding step when the cache is static. One cache serves every run,
        # so that the CUDA graph recorded in the warm-up still has the right addresses.
        cache = StaticCache(llm.model.config, max_cache_len=prompts.shape[1] + args.max_new_tokens)
        renamed = "cache" in inspect.signature(type(llm.model).forward).parameters  # after transformers 5.17
        settings["cache" if renamed else "past_key_values"] = cache
        settings["compile_config"] = CompileConfig()
        settings["compile_config"]._compile_all_devices = True  # or the CPU would be left out

    for iteration in range(args.warmup_iterations):
        show("Warming up", f"{iteration + 1} of {args.warmup_iterations}")
        torch.manual_seed(args.seed)
        llm.generate(prompts, **settings)
        if cache is not None:
            cache.reset()

    print(f"\n> {args.prompt}\n", flush=True)
    streamer = Streamer(llm)
    torch.manual_seed(args.seed)
    runtime.reset_peak_memory()
    start = runtime.clock()
    replies = llm.generate(prompts, streamer=streamer, **settings)
    end = runtime.clock()

    for index, reply in enumerate(replies[1:], start=2):
        if reply != replies[0]:
            print(f"\nReply {index}:\n{llm.decode(reply)}")
    new_tokens = sum(map(len, replies))
    print()
    show("Tokens", f"{prompts.numel()} in, {new_tokens} out, in a batch of {len(replies)}")
    show("Time", f"{duration(end - start)}, first token after {duration(streamer.first_token_time - start)}")
    if later_tokens := new_tokens - len(replies):
        show("Speed", f"{later_tokens / (end - streamer.first_token_time):.1f} tokens/s after the first")
    show("Peak memory", runtime.peak_memory())


def main(args: argparse.Namespace) -> None:
    if not args.prompt.strip():
        raise UsageError("--prompt", "must not be empty")
    runtime = choose_runtime(args)
    kernels = load_kernels(args.kernels_repo) if args.patch else None

    show_setup(runtime, args)
    with advice_if_out_of_memory("--batch-size", "lower it, or use fewer tokens or a smaller model"):
        llm = load_model(args, runtime)
        prompts = llm.encode(args.prompt).repeat(args.batch_size, 1)
        check_context(llm.model, prompts.shape[1], args.max_new_tokens)
        if kernels is not None:
            print(f"\n{kernels.patch(llm.model)}\n", flush=True)
        generate_and_report(llm, prompts, args, runtime)


if __name__ == "__main__":
    options.run(make_parser(), main)
