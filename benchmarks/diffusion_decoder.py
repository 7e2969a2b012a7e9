"""LTX-2.5's diffusion decoder with random bf16 weights, and its attention beside compiled FlexAttention."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .case import Case, Result, Setting, require_close
from .contenders import patch_strictly, race
from .timing import alternate, wall_timer

Grid = tuple[int, int, int]
BOX, HEADS, HEAD_DIM, FLEX_BLOCK = (11, 11, 11), 4, 64, 128


def _block_mask(grid: Grid, box: Grid, device: str) -> BlockMask:
    """The one that diffusers would make, without its dense mask: at full size that has 1.4 TB."""
    steps = (grid[1] * grid[2], grid[2], 1)

    def start(token: Tensor, axis: int) -> Tensor:
        return (token // steps[axis] % grid[axis] - box[axis] // 2).clamp(0, grid[axis] - box[axis])

    def sees(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        offsets = [key // steps[axis] % grid[axis] - start(query, axis) for axis in range(3)]
        t, h, w = [(offset >= 0) & (offset < size) for offset, size in zip(offsets, box, strict=True)]
        return t & h & w

    tokens = math.prod(grid)
    queries, blocks = torch.arange(tokens, device=device), -(-tokens // FLEX_BLOCK)
    firsts = sum(start(queries, axis) * steps[axis] for axis in range(3))
    is_seen = torch.zeros(blocks, blocks, dtype=torch.bool, device=device)
    for t in range(box[0]):
        for h in range(box[1]):
            for w in (0, box[2] - 1):
                is_seen[queries // FLEX_BLOCK, (firsts + t * steps[0] + h * steps[1] + w) // FLEX_BLOCK] = (
                    True
                )
    order = is_seen.byte().argsort(dim=1, descending=True, stable=True).int()
    counts = is_seen.sum(1, dtype=torch.int32)
    return BlockMask.from_kv_blocks(
        counts[None, None], order[None, None], mask_mod=sees, seq_lengths=(tokens, tokens)
    )


def _attention(grid: Grid, arch: int, setting: Setting) -> Callable[[], Result]:
    grid, box = ((3, 7, 8), (3, 5, 5)) if setting.tiny else (grid, BOX)
    heads = torch.randn(3, 1, math.prod(grid), HEADS, HEAD_DIM, device=setting.device, dtype=torch.bfloat16)
    compiled: Any = torch.compile(flex_attention, dynamic=False, disable=setting.tiny)
    flex = functools.partial(
        compiled, *heads.transpose(2, 3), block_mask=_block_mask(grid, box, setting.device)
    )

    def ours() -> Tensor:
        with setting.kernels.dispatch.arch.force(arch):
            return setting.kernels.ops.neighborhood.neighborhood_attention(*heads, grid, box, HEAD_DIM**-0.5)

    require_close(ours(), flex().transpose(1, 2), 2**-7)

    def measure() -> Result:
        timers = {"ours": wall_timer(ours, setting.device), "flex": wall_timer(flex, setting.device)}
        seconds, spread = alternate(timers, rounds=3)
        return Result(seconds, ("flex",), spread, flops=4 * heads[0].numel() * math.prod(box))

    return measure


def _decode(setting: Setting) -> Callable[[], Result]:
    """The stock model does not fit on a card, so the peer is our own decoding of twice the frames."""
    from tools.random_models import family_model  # slow to import, and the op benchmarks do without

    model = patch_strictly(
        setting, family_model("ltx2-decoder", setting.device, torch.bfloat16, tiny=setting.tiny)
    )

    def decode(frames: int) -> Callable[[], Any]:
        sizes = (2, 2, 3) if setting.tiny else ((frames - 1) // 8 + 1, 16, 24)
        latents = torch.randn(
            1, model.config.latent_channels, *sizes, device=setting.device, dtype=torch.bfloat16
        )
        if not model.decode(latents).sample.isfinite().all():
            raise AssertionError("the video is not finite")
        return functools.partial(model.decode, latents)

    return functools.partial(race, setting, {"ours": decode(49), "97 frames": decode(97)}, "97 frames", 3)


def cases() -> Iterator[Case]:
    for name, grid, arch in [("", (49, 128, 192), 0), ("", (25, 80, 128), 0), ("sm_80 ", (49, 128, 192), 80)]:
        yield Case(
            f"decoder boxes {name}{'x'.join(map(str, grid))}", functools.partial(_attention, grid, arch), 12
        )
    yield Case("decoder 768x512 49 frames", _decode, 20)
