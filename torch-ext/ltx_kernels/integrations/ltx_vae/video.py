"""The activations on their way through the autoencoder, and the patches that hand them on."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ...ops import paths
from ...ops.channels import pad_frames
from ...reference.channels import CHANNEL_MULTIPLE, MAX_CHANNELS
from ..forwards import Patch
from ..plain import are_alike, bare_patch, is_autocast, is_plain_tensor

PATH = "vae"


def takes_video(x: Tensor) -> bool:
    return (
        not torch.is_grad_enabled()
        and is_plain_tensor(x)
        and x.dim() == 5
        and x.numel() > 0
        and paths.takes(PATH, x.device)
        and not is_autocast(x)
    )


class Video:
    """`x + bias + residual` as `[B, T, H, W, C]`, left for the next kernel to add up on its way.

    It is changed in place, so that no caller keeps a large tensor alive once it has been read.
    """

    def __init__(self, x: Tensor) -> None:
        self.set(x)

    def set(self, x: Tensor, bias: Tensor | None = None) -> None:
        self.x, self.bias = x, bias
        self.residual: Tensor | None = None

    def add(self, term: Tensor) -> None:
        self.residual = term if self.residual is None else self.residual + term

    def is_added(self) -> bool:
        return self.bias is None and self.residual is None

    def fits_kernels(self) -> bool:
        x, residual = self.x, self.residual
        return (
            takes_video(x)
            and x.shape[4] % CHANNEL_MULTIPLE == 0
            and x.shape[4] <= MAX_CHANNELS
            and are_alike(x, residual)
            and (residual is None or residual.shape == x.shape)
        )

    def total(self) -> Tensor:
        if not self.is_added() and self.fits_kernels():
            self.set(pad_frames(self.x, self.bias, self.residual, 0, 0))
        elif not self.is_added():
            x = self.x if self.bias is None else self.x + self.bias
            self.set(x if self.residual is None else x + self.residual)
        return self.x

    def channels_first(self) -> Tensor:
        return self.total().movedim(-1, 1)

    def through(self, module: nn.Module, *arguments: Any) -> None:
        stage = bare_patch(module, Stage)
        if stage is not None and takes_video(self.x) and stage.covers(self, *arguments):
            stage.advance(self, *arguments)
        else:
            self.set(module(self.channels_first().contiguous(), *arguments).movedim(1, -1))


class Stage(Patch):
    """A module from one video to another. A patched parent lets it `advance`; any other calls it."""

    path = PATH
    summary = "channels last"

    def covers(self, video: Video, *arguments: Any) -> bool:
        return True

    def advance(self, video: Video, *arguments: Any) -> None:
        raise NotImplementedError

    def run(self, x: Tensor, *arguments: Any) -> Tensor:
        video = Video(x.movedim(1, -1)) if takes_video(x) else None
        if video is None or not self.covers(video, *arguments):
            return self.stock(x, *arguments)
        self.advance(video, *arguments)
        return video.channels_first().contiguous()  # a hook may `view` it

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return self.run(hidden_states)
