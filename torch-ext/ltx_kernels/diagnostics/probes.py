"""What `selftest` runs: a few calls for each kernel path, at the sizes of LTX-Video 2B and Llama-3-8B."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..ops import activations, conv, decode, gemm, norms, rope
from ..ops.activations import SILU
from ..ops.attention import attention
from ..ops.gemm import linear
from ..ops.qr import qr
from . import blackwell, eight_bits, gradients, stock
from .stock import EPS
from .trial import Draw, Probe

VIDEO = (2, 2688)  # samples and tokens


def _layer(new: Draw, n: int, k: int) -> tuple[Tensor, Tensor]:
    return new.weight(n, k), new(n)


def _joint_layers(new: Draw) -> list[Tensor]:
    return [each for _ in "qkv" for each in _layer(new, 2048, 2048)]


def _decoding_layer(new: Draw) -> tuple[Tensor, ...]:
    weights = (new.weight(heads, 128, 4096).flatten(0, 1) for heads in (32, 8, 8))
    return (new(8, 4096), new(4096), *weights, new(8, 128), new(8, 128), *new(2, 8, 16, 8, 128))


def _append(x: Tensor, norm: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    cos, sin, keys, values = others
    lengths = x.new_full(x.shape[:1], keys.shape[1], dtype=torch.int32)
    layers = (q, None, None, k, None, None, v, None, None)
    heads = (None, None, EPS, False, cos.float(), sin.float())
    queries = decode.decode_qkv(
        norms.rmsnorm(x, norm, EPS), *layers, *heads, keys, values, lengths, None, None, True
    )
    return queries, keys[:, -1:], values[:, -1:]


def _video(new: Draw, depth: int) -> tuple[Tensor, Tensor]:
    """With its channels last, as the patched autoencoder has it, and first, as the stock one does."""
    x = new(1, *((13, 64, 96) if new.device.type == "cuda" else (2, 3, 4)), depth)
    return x, x.movedim(-1, 1).contiguous()


def _resnet(new: Draw, depth: int) -> tuple[Tensor, ...]:
    return (*_video(new, depth), new(depth), new(depth), new.weight(depth, depth, 27))


def _convolve(x: Tensor, _: Tensor, scale: Tensor, shift: Tensor, filters: Tensor) -> Tensor:
    padded = conv.norm_pad_frames(x, None, x, None, scale, shift, EPS, 1, 1, True)[0]
    filters = conv.transpose_filters(filters).unflatten(1, (3, 3, 3))
    return functional.conv3d(padded.movedim(-1, 1), filters.movedim(-1, 1), padding=(0, 1, 1))


def _upsample(x: Tensor, _: Tensor, bias: Tensor) -> Tensor:
    return conv.pad_frames(conv.depth_to_space(x, bias, x), None, None, 1, 1).movedim(-1, 1)


def _reflect(x: Tensor, _: Tensor) -> Tensor:
    return conv.reflect_pad(x, None, x, None, None, None, EPS, True, 1, 1, True)[0].movedim(-1, 1)


def _prepend(x: Tensor, _: Tensor) -> Tensor:
    return conv.prepend_frames(x, None, x, x[:, :1], None, EPS, True, 2, 2, x.shape[4], True)[0].movedim(
        -1, 1
    )


def _matrices(new: Draw, *shape: int) -> tuple[Tensor]:
    """With a heavy diagonal, so that no rounding decides the sign of a reflector."""
    a = new(*shape)
    a.diagonal(dim1=-2, dim2=-1).add_(16)
    return (a,)


_QR: dict[str, Any] = {"ours": qr, "stock": torch.linalg.qr, "dtypes": (torch.float32,)}

PROBES = (
    Probe(
        "rows",
        "RMSNorm",
        lambda new: (new(4096, 4096), new(4096)),
        lambda x, weight: norms.rmsnorm_op(x, weight, EPS),
        stock.rmsnorm,
    ),
    Probe(
        "rows",
        "LayerNorm and modulation",
        lambda new: (new(*VIDEO, 2048), new(2, 1, 2048), new(2, 1, 2048)),
        lambda x, scale, shift: norms.adaln_op(x, scale, None, shift, None, None, EPS, True),
        lambda x, scale, shift: functional.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift,
    ),
    Probe(
        "rows",
        "RoPE",
        lambda new: (new(1, 4096, 32, 128), new(1, 4096, 1, 128), new(1, 4096, 1, 128)),
        lambda x, cos, sin: rope.rope_op(x, cos, sin, False),
        stock.rope,
    ),
    Probe(
        "rows",
        "SwiGLU",
        lambda new: (new(1024, 14336), new(1024, 14336)),
        activations.swiglu_op,
        lambda gate, up: functional.silu(gate) * up,
    ),
    Probe(
        "decode_attention",
        "8 x 2,048 keys",
        lambda new: (new(8, 1, 32, 128), *new(2, 8, 2048, 8, 128)),
        attention,
        stock.attention,
    ),
    Probe(
        "matrix_vector",
        "1 token",
        lambda new: (new(1, 14336), *_layer(new, 4096, 14336)),
        linear,
        functional.linear,
    ),
    Probe(
        "matrix_vector",
        "norm and SwiGLU, 16 tokens",
        lambda new: (new(16, 4096), new(4096), *new.weight(2, 14336, 4096)),
        lambda x, norm, gate, up: decode.decode_glu(
            norms.rmsnorm(x, norm, EPS), gate, None, None, up, None, None, SILU, None, None, True
        ),
        stock.norm_swiglu,
    ),
    Probe("matrix_vector", "norm, QKV and RoPE, 8 tokens", _decoding_layer, _append, stock.norm_qkv_rope),
    Probe(
        "attention",
        "2,688 tokens",
        lambda new: tuple(new(3, *VIDEO, 32, 64)),
        attention,
        stock.attention,
    ),
    Probe(
        "attention",
        "128 masked keys",
        lambda new: (new(*VIDEO, 32, 64), *new(2, 2, 128, 32, 64), (new(2, 1, 1, 128).sign() - 1) * 5000),
        lambda q, k, v, mask: attention(q, k, v, mask=mask),
        stock.attention,
    ),
    Probe(
        "attention",
        "2,048 tokens, causal",
        lambda new: (new(1, 2048, 32, 128), *new(2, 1, 2048, 8, 128)),
        lambda q, k, v: attention(q, k, v, causal=True),
        lambda q, k, v: stock.attention(q, k, v, causal=True),
    ),
    Probe(
        "product",
        "Q, K and V",
        lambda new: (new(*VIDEO, 2048), *_joint_layers(new)),
        lambda *operands: gemm.linear_qkv(*operands, None, None),
        lambda x, *layers: [functional.linear(x, *layers[i : i + 2]) for i in (0, 2, 4)],
    ),
    Probe(
        "product",
        "GELU",
        lambda new: (new(*VIDEO, 2048), *_layer(new, 8192, 2048)),
        lambda *operands: linear(*operands, activation="gelu_tanh"),
        lambda *operands: functional.gelu(functional.linear(*operands), approximate="tanh"),
    ),
    Probe(
        "product",
        "gate and residual",
        lambda new: (new(*VIDEO, 2048), new(2, 1, 2048), new(*VIDEO, 8192), *_layer(new, 2048, 8192)),
        lambda residual, gate, *operands: linear(*operands, gate=gate, residual=residual),
        lambda residual, gate, *operands: torch.addcmul(residual, gate, functional.linear(*operands)),
    ),
    *blackwell.PROBES,
    Probe(
        "vae",
        "norm and convolution",
        lambda new: _resnet(new, 128),
        _convolve,
        stock.norm_and_convolve,
    ),
    Probe("vae", "the same, 512 channels", lambda new: _resnet(new, 512), _convolve, stock.norm_and_convolve),
    Probe("vae", "upsampling", lambda new: (*_video(new, 1024), new(1024)), _upsample, stock.upsample),
    Probe("vae", "norm and reflection", lambda new: _video(new, 128), _reflect, stock.norm_and_reflect),
    Probe("vae", "norm and cached frames", lambda new: _video(new, 96), _prepend, stock.norm_and_prepend),
    Probe(
        "group_norm",
        "with SiLU",
        lambda new: (new(2, 640, 64, 64), new(2, 640), new(640), new(640)),
        lambda *operands: conv.group_norm(*operands, 32, EPS, True),
        stock.group_norm,
    ),
    *gradients.PROBES,
    Probe("qr", "20 of 32 x 32", lambda new: _matrices(new, 20, 32, 32), **_QR),
    Probe("qr", "32 of 128 x 96", lambda new: _matrices(new, 32, 128, 96), **_QR),
    Probe("qr", "8 of 640 x 256", lambda new: _matrices(new, 8, 640, 256), **_QR),
    Probe("qr", "8 of 4,200 x 64", lambda new: _matrices(new, 8, 4200, 64), **_QR),
    *eight_bits.PROBES,
)
