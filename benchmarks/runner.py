"""Lists the cases and runs them. One that raises costs only its own result."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Generator, Sequence

import torch

from tools.local import load_kernels

from . import (
    adapters,
    attention,
    backward,
    conv,
    diffusion_decoder,
    families,
    fine_tuning,
    fp8,
    generation,
    int8,
    linear,
    models,
    pipeline,
    precision,
    qr,
    rows,
)
from .case import Case, Result, Setting

Outcome = tuple[str, Result | str]  # a case's name, and its result or its error
Outcomes = Generator[Outcome, None, None]


def all_cases() -> list[Case]:
    groups = (
        rows,
        backward,
        conv,
        attention,
        linear,
        qr,
        fp8,
        int8,
        models,
        adapters,
        precision,
        pipeline,
        diffusion_decoder,
        generation,
        fine_tuning,
        families,
    )
    return [case for group in groups for case in group.cases()]


def prepare(case: Case, setting: Setting) -> Callable[[], Result] | str:
    try:
        return case.prepare(setting)
    except Exception:
        return traceback.format_exc()
    finally:
        torch.cuda.empty_cache()


def measure(prepared: Callable[[], Result] | str) -> Result | str:
    try:
        return prepared if isinstance(prepared, str) else prepared()
    except Exception:
        return traceback.format_exc()
    finally:
        torch.cuda.empty_cache()


@torch.no_grad()
def run_in_turn(cases: Sequence[Case], device: str) -> Outcomes:
    setting = Setting(load_kernels(), device)
    for case in cases:
        torch.compiler.reset()
        yield case.name, measure(prepare(case, setting))
