"""A `nix` that compiles nothing and uploads to a folder. The file in STAND_IN_NIX says how it behaves."""

import argparse
import json
import os
import sys
from pathlib import Path

from tests.packaging import stand_in_builder


def parse_arguments():
    nix = argparse.ArgumentParser(prog="nix")
    nix.add_argument("--extra-experimental-features", choices=["nix-command flakes"], required=True)
    subcommands = nix.add_subparsers(dest="subcommand", required=True)
    build, run = subcommands.add_parser("build"), subcommands.add_parser("run")
    for parser, output in ((build, ".#bundle"), (run, ".#kernel-builder")):
        parser.add_argument("--no-update-lock-file", action="store_true", required=True)
        parser.add_argument("output", choices=[output])
    build.add_argument("--print-build-logs", action="store_true")
    build.add_argument("--out-link", type=Path, required=True)
    run.add_argument("command", nargs=argparse.REMAINDER)
    return nix.parse_args()


def upload(command, plan):
    builder = argparse.ArgumentParser(prog="kernel-builder")
    builder.add_argument("subcommand", choices=["upload"])
    builder.add_argument("folder", type=Path)
    builder.add_argument("--repo-id", required=True)
    builder.add_argument("--private", action="store_true")
    args = builder.parse_args([word for word in command if word != "--"])

    repo = Path(plan["repos"], args.repo_id)
    stand_in_builder.upload(Path(plan.get("uploads_instead", args.folder)), repo)
    if "loses" in plan:
        for path in repo.glob(plan["loses"]):
            path.unlink()
    if "damages" in plan:
        for path in repo.glob(plan["damages"]):
            path.write_text("raise ImportError('damaged')")


def main():
    plan, args = json.loads(Path(os.environ["STAND_IN_NIX"]).read_text()), parse_arguments()
    with open(plan["log"], "a") as log:
        call = {"subcommand": args.subcommand, "words": sys.argv, "token": os.environ.get("HF_TOKEN")}
        print(json.dumps(call), file=log)
    if plan.get("fails") == args.subcommand:
        sys.exit(f"stand-in nix: {args.subcommand} failed")
    if args.subcommand == "build":
        args.out_link.symlink_to(plan["bundle"])
    else:
        upload(args.command, plan)


if __name__ == "__main__":
    main()
