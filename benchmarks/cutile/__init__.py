"""RMSNorm, a GEMM and attention in cuTile Python, as peers. They need the `cutile` dependency group."""

import importlib.util


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("cuda", "cuda.tile")))
