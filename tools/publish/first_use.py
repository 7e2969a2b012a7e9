"""Does what a new user does: get_kernel, then an op. The last word that it prints is the build's id."""

import argparse

import torch
from kernels import get_kernel


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.publish.first_use", description=__doc__)
    parser.add_argument("repo_id")
    parser.add_argument("version", type=int)
    args = parser.parse_args()

    kernels = get_kernel(args.repo_id, version=args.version, trust_remote_code=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, weight = torch.randn(8, 256, device=device), torch.randn(256, device=device)
    torch.testing.assert_close(kernels.rmsnorm(x, weight, 1e-6), torch.rms_norm(x, [256], weight, 1e-6))
    print(f"rmsnorm is right on {device} in {kernels.__name__}")


if __name__ == "__main__":
    main()
