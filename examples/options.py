"""The command-line flags that the scripts share, and how they fail."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

Number = TypeVar("Number", int, float)


class UsageError(Exception):
    """A problem that the user can fix by changing an argument."""

    def __init__(self, argument: str, problem: str) -> None:
        super().__init__(f"argument {argument}: {problem}")


def summary(error: BaseException) -> str:
    """The first line of another library's error."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def number(kind: type[Number], lowest: float, highest: float = math.inf) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        value = kind(text)
        if not lowest <= value <= highest or value == math.inf:
            bounds = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
            raise argparse.ArgumentTypeError(f"must be {bounds}, got {text}")
        return value

    parse.__name__ = kind.__name__  # for argparse's "invalid int value"
    return parse


def add_model_flags(parser: argparse.ArgumentParser, default: str, sizes: Sequence[str]) -> None:
    source = parser.add_argument_group("model").add_mutually_exclusive_group()
    source.add_argument("--model", default=default, help="a Hub repo id or a folder (default: %(default)s)")
    source.add_argument(
        "--random-weights", choices=sizes, help="download nothing: a model of this size with random weights"
    )


def add_runtime_flags(parser: argparse.ArgumentParser, cpu_dtype: str) -> None:
    group = parser.add_argument_group("runtime")
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")
    group.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help=f"default: bfloat16 on a GPU that has it, float16 on an older one, {cpu_dtype} on the CPU",
    )
    group.add_argument(
        "--kernels-repo",
        metavar="REPO_ID",
        help="download and run the kernels published in this Hub repo (default: the local build)",
    )
    parser.set_defaults(cpu_dtype=cpu_dtype)


def add_benchmark_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("speed")
    kernels = group.add_mutually_exclusive_group()
    kernels.add_argument(
        "--use-optimized-kernels", dest="patch", action="store_true", help="patch the model (the default)"
    )
    kernels.add_argument(
        "--no-optimized-kernels", dest="patch", action="store_false", help="run the stock model"
    )
    parser.set_defaults(patch=True)
    group.add_argument("--compile", action="store_true", help="use torch.compile, with either of the above")
    group.add_argument(
        "--batch-size", type=number(int, 1), default=1, help="outputs at once (default: %(default)s)"
    )
    group.add_argument(
        "--warmup-iterations",
        type=number(int, 0),
        default=1,
        help="untimed runs before the timed one (default: %(default)s)",
    )


def add_seed_flag(group: argparse._ActionsContainer) -> None:
    group.add_argument("--seed", type=number(int, 0, 2**63 - 1), default=0, help="default: %(default)s")


def run(parser: argparse.ArgumentParser, main: Callable[[argparse.Namespace], None]) -> None:
    try:
        main(parser.parse_args())
    except UsageError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\n")
