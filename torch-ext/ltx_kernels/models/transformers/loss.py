"""The loss of a `ForCausalLM`. Its own forward runs, without the labels."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from ...fused.loss import next_token_loss
from ...patching.diversion import Mark, can_divert, divert
from ...patching.marks import is_intercepted
from ...patching.stock_code import Skip, defining_class, is_foreign, vetted
from ...runtime.generation import coverage

SOURCE = "transformers.loss.loss_utils"
OPTIONS = ("num_items_in_batch", "ignore_index", "shift_labels")
PARAMETERS = ["logits", "labels", "vocab_size", *OPTIONS, "kwargs"]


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
        outputs = self.stock(model, *args, **kwargs)
        options = {name: kwargs[name] for name in OPTIONS if name in kwargs}
        fits = outputs.logits.shape[-1] == model.config.vocab_size == model.vocab_size
        loss = next_token_loss(outputs.logits, labels, **options) if fits else None
        if loss is None:
            loss = self._loss(outputs.logits, labels, model.config.vocab_size, **options)
        return type(outputs)(loss=loss, **outputs)

    def _is_usual(self, model: Any) -> bool:
        is_intact = self._forward_code.is_intact(model) and self._loss_code.is_intact()
        return is_intact and model.loss_function is self._loss and not is_intercepted()
