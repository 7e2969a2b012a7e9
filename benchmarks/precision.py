"""Models at their true widths in each precision. All blocks of a kind take the same time, so a few do.

"Ours" is the patched model in bf16. Where torchao is installed, its row-wise FP8, compiled, runs too.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import families
from .case import Case, Result, Setting, relative_error, require_close
from .contenders import compare, compile_blocks, compile_layers, patch_strictly, sharing_weights
from .families import Step
from .models import Video, ltx_step_inputs

MODES: dict[str, dict[str, Any]] = {
    "fp8": {"fp8": True},
    "fp8+attention": {"fp8": True, "int8": "attention"},
    "int8 linear": {"int8": "linear"},
    "int8": {"int8": True},
}
# A random model amplifies rounding, so 8 bits may move it this many times as far as our bf16 kernels do.
# That tells a wrong result; benchmarks.accuracy measures the error.
MAX_ERROR_RATIO = 16

Workload = Callable[[Setting], tuple[Any, Step]]


def _ltx(size: str, layers: int, video: Video, batch: int, setting: Setting) -> tuple[Any, Step]:
    from tools.random_models import ltx_transformer  # slow to import, and the op benchmarks do without

    model = ltx_transformer(
        "tiny" if setting.tiny else size, setting.device, torch.bfloat16, num_layers=layers
    )
    inputs = ltx_step_inputs(model, video._replace(width=64, height=64) if setting.tiny else video, batch)
    return model, lambda each: each(**inputs).sample


def _family(
    name: str, make_step: Callable[[Any, bool], Step], setting: Setting, **layers: int
) -> tuple[Any, Step]:
    from tools.random_models import family_model

    model = family_model(name, setting.device, torch.bfloat16, tiny=setting.tiny, **layers)
    return model, make_step(model, setting.tiny)


def _llama(setting: Setting) -> tuple[Any, Step]:
    """Only the last token's logits, as in `generate()`: all would outweigh so few layers."""
    from tools.random_models import causal_lm

    model = causal_lm("tiny" if setting.tiny else "8b", setting.device, torch.bfloat16, num_hidden_layers=4)
    prompt = torch.randint(model.config.vocab_size, (1, 32 if setting.tiny else 4096), device=setting.device)
    return model, lambda each: each(prompt, use_cache=False, logits_to_keep=1).logits


def with_torchao_fp8(model: Any) -> Any:
    """In the large layers of its blocks."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    def is_wanted(layer: Any, name: str) -> bool:
        return (
            type(layer) is torch.nn.Linear
            and ("blocks." in name or "layers." in name)
            and layer.out_features % 16 == 0
        )

    twin = copy.deepcopy(model)
    # Inductor's settings are left alone: torchao's would tune for minutes.
    quantize_(
        twin,
        Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False),
        is_wanted,
    )
    return twin


def _prepare(workload: Workload, setting: Setting) -> Callable[[], Result]:
    eager, step = workload(setting)
    compiler = compile_blocks if hasattr(eager, "compile_repeated_blocks") else compile_layers
    variants = {name: sharing_weights(eager) for name in MODES}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is skipped")  # the tiny models' heads are too narrow
        for name, mode in MODES.items():
            setting.kernels.patch(variants[name], **mode, strict=not setting.tiny)
    if not setting.tiny and importlib.util.find_spec("torchao"):
        variants["torchao fp8"] = compiler(setting, with_torchao_fp8(eager))
    ours, compiled = patch_strictly(setting, sharing_weights(eager)), compiler(setting, eager)
    expected = step(eager)
    limit = MAX_ERROR_RATIO * max(relative_error(step(ours), expected), 2**-8)
    for model in variants.values():
        require_close(step(model), expected, limit)
    race = compare(setting, step, rounds=4, ours=ours, compiled=compiled, eager=eager, **variants)
    return lambda: dataclasses.replace(race(), variants=tuple(variants))


def cases() -> Iterator[Case]:
    ltx, family, large = (
        functools.partial(functools.partial, _ltx),
        functools.partial(functools.partial, _family),
        Video(121, 1216, 704),
    )
    ltx2_step = functools.partial(families.ltx2_step, batch=1, size=(22, 40))
    workloads: list[tuple[str, Workload, int]] = [
        ("LTX-2B 49 frames, 14 layers", ltx("2b", 14, Video(49), 2), 6),
        ("LTX-13B 1216x704 121 frames, 4 layers", ltx("13b", 4, large, 1), 8),
        ("LTX-13B 960x544 97 frames, 4 layers", ltx("13b", 4, Video(97, 960, 544), 1), 7),
        ("LTX-2 1280x704 121 frames, 3 layers", family("ltx2", ltx2_step, num_layers=3), 9),
        ("Wan 14B 832x480 81 frames, 2 layers", family("wan", families.wan_step, num_layers=2), 12),
        ("Qwen-Image 1328, 4 layers", family("qwen-image", families.qwen_image_step, num_layers=4), 7),
        (
            "FLUX.2 klein 1024, 4 layers",
            family("flux2-klein", families.flux2_step, num_layers=1, num_single_layers=3),
            7,
        ),
        ("Llama-3-8B prefill 4096, 4 layers", _llama, 10),
    ]
    for name, workload, gigabytes in workloads:
        yield Case(f"precision {name}", functools.partial(_prepare, workload), gigabytes)
