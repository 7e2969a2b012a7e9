"""Which code, calls and devices the fast path covers. Each check raises `NotCovered` with its reason."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...dispatch import paths
from ...dispatch.limits import MAX_DECODE_BATCH
from ...dispatch.rules import has_tensor_cores
from ...patching.diversion import original
from ...patching.guards import is_plain_tensor, is_recast
from ...patching.marks import is_class_forward, is_intercepted
from ...patching.stock_code import (
    Skip,
    StockCode,
    defining_class,
    is_foreign,
    mirrored,
    qualified_name,
    source_of,
)

# The major versions of the GPUs that get the fast path.
GRAPH_GPUS: tuple[int, ...] = (7, 8, 9, 10, 12)

# transformers renamed the argument between 5.17 and 5.27.
CACHE_NAMES = ("cache", "past_key_values")
LOOP_SOURCE = "transformers.generation.utils"
# The methods that run on the proxy, or whose work the fast path does itself or takes for granted.
LOOP_METHODS = (
    "_sample",
    "_prefill",
    "_prepare_cache_for_generation",
    "_prepare_generation_config",
    "_update_model_kwargs_for_generation",
    "_valid_auto_compile_criteria",
    "prepare_inputs_for_generation",
)
# Phi-3's adds its spec's `short_context`, and Gemma 3's keeps PROMPT_ARGUMENTS from the steps.
KNOWN_OVERRIDES = frozenset(
    (f"transformers.models.{name}", "prepare_inputs_for_generation")
    for name in (
        "phi3.modeling_phi3.Phi3ForCausalLM",
        "gemma3.modeling_gemma3.Gemma3ForConditionalGeneration",
    )
)
LOOP_PARAMETERS = (
    "self input_ids logits_processor stopping_criteria generation_config synced_gpus streamer model_kwargs"
)
LOOP_CALLS = frozenset(("_prefill", "prepare_inputs_for_generation", "__call__"))
MULTIMODAL = "ForConditionalGeneration"
# What a multimodal model's loop keeps, and hands to the prefill alone.
PROMPT_ARGUMENTS = frozenset(("pixel_values", "token_type_ids", "mm_encoder_outputs"))


class Forward(NamedTuple):
    """Of a module around the layers, which has no patch to vouch for its code."""

    parameters: tuple[str, ...]  # each with a place for the name of the cache
    reads: str  # the attributes that it may use

    def signatures(self) -> tuple[str, ...]:
        return tuple(each.format(name) for each in self.parameters for name in CACHE_NAMES)


_TEXT = "input_ids attention_mask position_ids {} inputs_embeds"
_IMAGES = (
    "input_ids pixel_values attention_mask position_ids {} token_type_ids inputs_embeds labels use_cache"
)
_ENDS = ("lm_kwargs", "mm_encoder_outputs kwargs")
FORWARDS = {
    "ForCausalLM": Forward(
        (f"{_TEXT} labels use_cache logits_to_keep kwargs",), "model lm_head config vocab_size"
    ),
    MULTIMODAL: Forward(tuple(f"{_IMAGES} logits_to_keep {end}" for end in _ENDS), "model lm_head config"),
    "MultimodalModel": Forward(
        tuple(f"{_IMAGES} {end}" for end in _ENDS), "language_model config vocab_size"
    ),
    "Model": Forward(
        (f"{_TEXT} use_cache kwargs",), "embed_tokens rotary_emb layers norm config has_sliding_layers"
    ),
    "RotaryEmbedding": Forward(("x position_ids", "x position_ids layer_type"), "inv_freq attention_scaling"),
    "ScaledEmbedding": Forward(("input_ids",), "embed_scale weight"),
}
# What the loop may hand to a step: the fast path reads it, or the stock step would ignore it.
STEP_ARGUMENTS = frozenset(
    (
        *CACHE_NAMES,
        "attention_mask",
        "position_ids",
        "use_cache",
        "logits_to_keep",
        "inputs_embeds",
        "tokenizer",
    )
)


class NotCovered(Exception):
    """Sends the call, or what is left of it, down the ordinary path."""


def require(holds: object, reason: str) -> None:
    if not holds:
        raise NotCovered(reason)


def family_of(model: nn.Module) -> tuple[str, str]:
    """The start and the end of the qualified name of the class of transformers that it is."""
    names = map(qualified_name, reversed(type(model).__mro__))
    return next(
        (name.removesuffix(end), end)
        for name in names
        for end in ("ForCausalLM", MULTIMODAL)
        if name.endswith(end)
    )


def vet_forward(module: nn.Module, class_name: str, role: str, more_reads: str = "") -> StockCode:
    """Raises `Skip` unless it is that class's, as `FORWARDS` describes it."""
    owner, forward = defining_class(module), FORWARDS[role]
    if qualified_name(owner) != class_name or type(module).__call__ is not nn.Module.__call__:
        raise Skip("it has a forward of its own")
    return mirrored(owner, "forward", module, forward.signatures(), f"{forward.reads} {more_reads}")


def check_forward(module: nn.Module, class_name: str, role: str, more_reads: str) -> None:
    try:
        vet_forward(module, class_name, role, more_reads)
    except Skip as reason:
        raise NotCovered(f"{type(module).__name__}: {reason}") from None


def is_causal(config: Any) -> bool:
    return getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)


def has_unwrapped_forward(module: Any, dtype: torch.dtype) -> bool:
    """accelerate's mixed precision leaves wrappers, which change nothing if it is the weights' own."""
    forward = module.forward
    if isinstance(forward, MethodType) and source_of(forward.__func__) == "accelerate.utils.operations":
        casting = getattr(getattr(forward, "__wrapped__", None), "model_forward", None)
        if casting is None or source_of(casting) != "torch.amp.autocast_mode":
            return False
        autocast = inspect.getclosurevars(casting).nonlocals.get("autocast_instance")
        if getattr(autocast, "fast_dtype", None) != dtype:
            return False
        forward = MethodType(casting.__wrapped__, forward.__self__)
    return is_class_forward(module, forward)


def is_class_method(model: nn.Module, name: str) -> bool:
    method = getattr(model, name, None)
    return (
        isinstance(method, MethodType)
        and method.__self__ is model
        and method.__func__ is getattr(type(model), name, None)
    )


def is_loop_method(cls: type, name: str, decorated: bool = False) -> bool:
    """With `decorated`, for a method whose decorators stay in force, whoever's they are."""
    function = getattr(cls, name, None)
    return source_of(original(function)) == LOOP_SOURCE and (
        decorated or not is_foreign(function, name, LOOP_SOURCE)
    )


def _is_known_override(cls: type, name: str) -> bool:
    """It must pass the call on to the loop's own method."""
    owners = [each for each in cls.__mro__ if name in vars(each)]
    return (
        len(owners) == 2
        and (qualified_name(owners[0]), name) in KNOWN_OVERRIDES
        and source_of(original(getattr(cls, name))) == owners[0].__module__
        and not is_foreign(getattr(cls, name), name, owners[0].__module__)
        and is_loop_method(owners[1], name)
    )


def check_loop(model: Any) -> None:
    for name in LOOP_METHODS:
        is_known = is_loop_method(type(model), name) or _is_known_override(type(model), name)
        require(is_known and is_class_method(model, name), f"{name} is overridden")
    loop = inspect.unwrap(type(model)._sample)
    require(
        list(inspect.signature(loop).parameters) == LOOP_PARAMETERS.split()
        and LOOP_CALLS.issubset(loop.__code__.co_names),
        "this release of transformers has an unknown decoding loop",
    )


def check_call(model: Any, arguments: Mapping[str, Any]) -> None:
    """`arguments` are those of `generate`, by name."""
    options = arguments.get("kwargs", {})
    require(arguments.get("custom_generate") is None, "custom_generate is set")
    require(options.get("cache_implementation") != "paged", "the cache is paged")
    config, _ = model._prepare_generation_config(arguments.get("generation_config"), **options)
    mode = config.get_generation_mode(arguments.get("assistant_model")).value
    require(mode in ("greedy_search", "sample"), f"it is {mode.replace('_', ' ')}")
    kind = config.cache_implementation
    require(kind in (None, "dynamic", "static"), f"the cache is {kind}")
    require(kind != "static" or config.compile_config is None, "compile_config is set")
    for name in ("output_attentions", "output_hidden_states"):
        require(not (getattr(config, name) or getattr(model.config, name)), f"{name} is set")


def check_batch(batch: int) -> None:
    require(
        0 < batch <= MAX_DECODE_BATCH, f"the batch is {batch}, and its kernels take 1 to {MAX_DECODE_BATCH}"
    )


def check_step_arguments(model: nn.Module, arguments: Mapping[str, Any]) -> None:
    known = STEP_ARGUMENTS | PROMPT_ARGUMENTS if family_of(model)[1] == MULTIMODAL else STEP_ARGUMENTS
    require(arguments.get("is_causal") is not False, "attention is not causal")
    for name, value in arguments.items():
        require(name in known or value is None or value is False, f"{name} is set")
    require(arguments.get("use_cache") and any(name in arguments for name in CACHE_NAMES), "use_cache is off")
    require(isinstance(arguments.get("logits_to_keep", 1), int), "logits_to_keep is a tensor")
    positions = arguments.get("position_ids")
    require(positions is not None and positions.dim() == 2, "position_ids are not [batch, tokens]")


def check_device(weight: Tensor) -> None:
    require(is_plain_tensor(weight), "the weights are offloaded, sharded or quantised")
    require(not is_recast(weight), "autocast is on")
    require(not is_intercepted(), "a torch function mode is on")
    if weight.is_cuda:
        require(paths.major(weight.device) in GRAPH_GPUS, "it is switched off for this GPU")
        require(has_tensor_cores(weight), f"its kernels do not take {weight.dtype} on this GPU")
