"""Fine-tunes a LoRA of a language model on a text file, and saves it in PEFT's format."""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from examples import options
from examples.checkpoints import find_checkpoint
from examples.language_model import DEFAULT_MODEL, LanguageModel
from examples.options import UsageError, number, summary
from examples.runtime import Runtime, advice_if_out_of_memory, choose_runtime, load_kernels, show


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    default = "default: %(default)s"
    parser.add_argument("--model", default=DEFAULT_MODEL, help=f"a Hub repo id or a folder ({default})")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 file")
    parser.add_argument("--output", type=Path, required=True, help="a new or empty folder")
    parser.add_argument("--rank", type=number(int, 1), default=16, help=default)
    parser.add_argument("--steps", type=number(int, 1), default=200, help=default)
    parser.add_argument("--batch-size", type=number(int, 1), default=4, help=default)
    parser.add_argument("--length", type=number(int, 2), default=512, help=f"tokens a sample ({default})")
    parser.add_argument("--learning-rate", type=number(float, 0), default=2e-4, help=default)
    options.add_seed_flag(parser)
    options.add_runtime_flags(parser, cpu_dtype="float32")
    return parser


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise UsageError("--text", f"cannot read {path}: {summary(error)}") from error


def make_empty_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError("--output", f"cannot make {path}: {summary(error)}") from error
    if any(path.iterdir()):
        raise UsageError("--output", f"{path} is not empty")


def train(model: Any, samples: Tensor, args: argparse.Namespace, runtime: Runtime) -> None:
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], args.learning_rate
    )
    scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.dtype == torch.float16)
    for step in range(1, args.steps + 1):
        batch = samples[torch.randint(len(samples), (args.batch_size,))].to(runtime.device)
        loss = model(batch, labels=batch, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step % 10 == 0 or step in (1, args.steps):
            show(f"Step {step}", f"{loss.item():.4f}")
            if not math.isfinite(loss.item()):
                raise UsageError("--learning-rate", "the loss is not finite, so nothing was written")


def main(args: argparse.Namespace) -> None:
    from peft import LoraConfig, get_peft_model

    runtime, text, kernels = choose_runtime(args), read_text(args.text), load_kernels(args.kernels_repo)
    make_empty_folder(args.output)
    with advice_if_out_of_memory("--batch-size", "lower it or --length, or use a smaller model"):
        llm = LanguageModel.pretrained(find_checkpoint(args.model, "config.json"), runtime)
        tokens = torch.tensor(llm.tokenizer.encode(text, verbose=False))
        if len(tokens) < args.length:
            raise UsageError("--length", f"the text has only {len(tokens)} tokens")
        torch.manual_seed(args.seed)
        config = LoraConfig(
            r=args.rank, lora_alpha=args.rank, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        model = get_peft_model(llm.model, config).train()
        print(f"{kernels.patch(model)}\n", flush=True)
        train(model, tokens.unfold(0, args.length, 1), args, runtime)
    model.save_pretrained(args.output)
    show("Peak memory", runtime.peak_memory())
    show("Wrote", args.output)


if __name__ == "__main__":
    options.run(make_parser(), main)
