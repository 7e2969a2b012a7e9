"""The `ltx-kernels` command."""

from __future__ import annotations

import argparse
import sys

from .diagnostics.running import TIMEOUT, selftest


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ltx-kernels")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "selftest",
        help="check every kernel path on a GPU, and time it against PyTorch",
        description="Exits with 1 if a path failed or could not be tested.",
    )
    command.add_argument("--device", help="such as cuda:1; the default is the first GPU, or cpu with none")
    command.add_argument(
        "--timeout", type=float, default=TIMEOUT, help="seconds until a kernel counts as hung"
    )
    arguments = parser.parse_args(words)
    try:
        result = selftest(arguments.device, timeout=arguments.timeout)
    except ValueError as error:
        command.error(str(error))
    print(result)
    return 0 if result.passed else 1


if __name__ == "__main__":
    sys.exit(main())
