"""The loss of a `ForCausalLM`. Its own forward runs, without the labels."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ...fused.loss import next_token_loss
from ...patching.diversion import Mark, can_divert, divert
from ...patching.guards import are_plain, autocast_dtype, plain_parameters
from ...patching.marks import is_intercepted
from ...patching.stock_code import Skip, defining_class, is_foreign, vetted
from ...runtime.generation import coverage

SOURCE = "transformers.loss.loss_utils"
OPTIONS = ("num_items_in_batch", "ignore_index", "shift_labels")
PARAMETERS = ["logits", "labels", "vocab_size", *OPTIONS, "kwargs"]


class _HeadRecorder:
    """The model as its own forward sees it. It notes what the head is given."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def lm_head(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden.detach().clone()
        return self._model.lm_head(hidden)


class LossMark(Mark):
    def __init__(self, model: Any) -> None:
        """Raises `Skip` unless the model and the loss are the ones that this was written after."""
        prefix, role = coverage.family_of(model)
        self._forward_code = coverage.vet_forward(model, prefix + role, role)
        self._loss = sys.modules[SOURCE].ForCausalLMLoss
        is_known = list(inspect.signature(self._loss).parameters) == PARAMETERS
        if not is_known or is_foreign(self._loss, "ForCausalLMLoss", SOURCE):
            raise Skip("ForCausalLMLoss has been replaced")
        if role == coverage.MULTIMODAL or not can_divert(defining_class(model), "forward"):
            raise Skip("an unfamiliar wrapper holds its forward")
        self._loss_code = vetted(self._loss)
        super().__init__(divert(defining_class(model), "forward", is_model=True))

    def run(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("labels") is None or not self._is_usual(model):
            return self.stock(model, *args, **kwargs)
        labels = kwargs.pop("labels")
        outputs, remake = self._without_loss(model, args, kwargs)
        options = {name: kwargs[name] for name in OPTIONS if name in kwargs}
        fits = outputs.logits.shape[-1] == model.config.vocab_size == model.vocab_size
        loss = next_token_loss(outputs.logits, labels, remake, **options) if fits else None
        if loss is None:
            loss = self._loss(outputs.logits, labels, model.config.vocab_size, **options)
        return type(outputs)(loss=loss, **outputs)

    def _without_loss(self, model: Any, args: Any, kwargs: Any) -> tuple[Any, Callable[[], Tensor] | None]:
        """The outputs and, if the head is a plain layer, a way to compute their logits again."""
        is_needed = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        head = plain_parameters(model.lm_head, nn.Linear) if is_needed else None
        if head is None or not are_plain(*head):
            return self.stock(model, *args, **kwargs), None
        recorder = _HeadRecorder(model)
        outputs = self.stock(recorder, *args, **kwargs)
        hidden, dtype, stock = recorder.hidden, autocast_dtype(recorder.hidden), self.stock
        body = sys.modules[stock.__module__].BaseModelOutputWithPast(last_hidden_state=hidden)
        only_head = SimpleNamespace(
            model=lambda **_: body, lm_head=lambda x: nn.functional.linear(x, *head), config=model.config
        )

        def remake() -> Tensor:
            with torch.no_grad(), torch.autocast(hidden.device.type, dtype, enabled=dtype is not None):
                return stock(only_head).logits

        return outputs, remake

    def _is_usual(self, model: Any) -> bool:
        is_intact = self._forward_code.is_intact(model) and self._loss_code.is_intact()
        return is_intact and model.loss_function is self._loss and not is_intercepted()
