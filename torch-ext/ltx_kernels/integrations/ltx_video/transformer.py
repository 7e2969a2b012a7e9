"""The block, and the model that chains the blocks."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from ..choice import short_step, waits_for_python
from ..diffusers_attention import add_attention
from ..feed_forward import FeedForward
from ..forwards import Patch
from ..graphs.forward import Replays
from ..hidden import Hidden, modulations, norm_and_modulate
from ..norms import NormPatch
from ..plain import bare_patch, takes_quantized
from .attention import SOURCE
from .rotary import with_pairs


class Block(Patch):
    summary = "residual + norm + modulation"
    signatures = ("hidden_states encoder_hidden_states temb image_rotary_emb encoder_attention_mask",)
    reads = "norm1 attn1 norm2 attn2 ff scale_shift_table"

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        encoder_attention_mask: Tensor | None = None,
    ) -> Tensor:
        context = (encoder_hidden_states, temb, image_rotary_emb, encoder_attention_mask)
        return self.advance(Hidden(hidden_states), *context).value()

    def advance(
        self,
        hidden: Hidden,
        text: Tensor,
        temb: Tensor,
        rotary: tuple[Tensor, Tensor] | None,
        mask: Tensor | None,
    ) -> Hidden:
        block = self.module
        table = block.scale_shift_table
        shift1, scale1, gate1, shift2, scale2, gate2 = modulations(
            temb.reshape(hidden.residual.shape[0], temb.shape[1], table.shape[0], -1), table
        )
        narrow = self.fp8 and takes_quantized(block.attn1, hidden.residual)
        branch, x = norm_and_modulate(block.norm1, hidden, scale1, shift1, narrow)
        x = add_attention(
            block.attn1, x, gate1, hidden_states=branch, encoder_hidden_states=None, image_rotary_emb=rotary
        ).value()
        del branch
        hidden = add_attention(
            block.attn2, x, None, x, encoder_hidden_states=text, image_rotary_emb=None, attention_mask=mask
        )
        narrow = self.fp8 and takes_quantized(block.ff, hidden.residual)
        branch, x = norm_and_modulate(block.norm2, hidden, scale2, shift2, narrow)
        del hidden  # the feed-forward is where memory peaks
        feed_forward = bare_patch(block.ff, FeedForward)
        if feed_forward is None:
            return Hidden(x, block.ff(branch), gate2)
        return feed_forward.add_to(x, gate2, branch)


class Transformer(Patch):
    summary = "residuals carried into the next norm"
    signatures = (
        (
            "hidden_states encoder_hidden_states timestep encoder_attention_mask num_frames height width "
            "rope_interpolation_scale video_coords attention_kwargs return_dict"
        ),
    )
    reads = (
        "rope proj_in time_embed caption_projection transformer_blocks scale_shift_table norm_out proj_out "
        "gradient_checkpointing _gradient_checkpointing_func"
    )
    is_model = True

    @classmethod
    def study(cls, module: Any) -> dict[str, Any]:
        return {"output_class": sys.modules[SOURCE].Transformer2DModelOutput}

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        encoder_attention_mask: Tensor | None,
        num_frames: int | None = None,
        height: int | None = None,
        width: int | None = None,
        rope_interpolation_scale: Any = None,
        video_coords: Tensor | None = None,
        attention_kwargs: dict[str, Any] | None = None,
        return_dict: bool = True,
    ) -> Any:
        model = self.module
        geometry = (num_frames, height, width, rope_interpolation_scale, video_coords)
        inputs = (hidden_states, encoder_hidden_states, timestep, encoder_attention_mask, *geometry)
        if model.gradient_checkpointing and torch.is_grad_enabled():  # the blocks' patches run under it
            return self.stock(*inputs, attention_kwargs=attention_kwargs, return_dict=return_dict)
        sample = self._step(*inputs)
        return self.facts.output_class(sample=sample) if return_dict else (sample,)

    def _step(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        timestep: Tensor,
        mask: Tensor | None,
        *geometry: Any,
    ) -> Tensor:
        model = self.module
        rotary = model.rope(hidden_states, *geometry)
        if mask is not None and mask.dim() == 2:
            mask = ((1 - mask.to(hidden_states.dtype)) * -10000.0)[:, None]
        x = model.proj_in(hidden_states)
        batch, _, channels = x.shape
        embeddings = model.time_embed(timestep.flatten(), batch_size=batch, hidden_dtype=x.dtype)
        temb, final_temb = (each.view(batch, -1, each.shape[-1]) for each in embeddings)
        text = model.caption_projection(encoder_hidden_states).view(batch, -1, channels)

        def finish(hidden: Hidden) -> Tensor:
            shift, scale = modulations(final_temb[:, :, None], model.scale_shift_table)
            return model.proj_out(norm_and_modulate(model.norm_out, hidden, scale, shift)[0])

        blocks = model.transformer_blocks
        inputs: list[Any] = [x, text, temb, mask]
        del x  # the first block frees it
        if self._gains_from_a_graph(inputs[0], rotary):
            inputs += [*rotary, *(table.one_per_pair for table in rotary)]
            function = functools.partial(_run_short_step, blocks)
            return self.mark.kept(model, Replays).run(blocks, function, inputs, finish)
        if not torch.compiler.is_compiling():
            self.mark.release(model)
        return finish(_run_blocks(blocks, inputs, rotary))

    def _gains_from_a_graph(self, x: Tensor, rotary: Any) -> bool:
        return (
            self.fp8
            and not torch.compiler.is_compiling()
            and not torch.is_grad_enabled()
            and bare_patch(self.module.norm_out, NormPatch)
            is not None  # a hook could keep the graph's memory
            and waits_for_python(x, x.shape[-1])
            and all(hasattr(table, "one_per_pair") for table in rotary)
        )


def _run_short_step(blocks: nn.Module, *inputs: Any) -> Hidden:
    *others, cos, sin, cos_pairs, sin_pairs = inputs
    with short_step():
        return _run_blocks(blocks, others, (with_pairs(cos, cos_pairs), with_pairs(sin, sin_pairs)))


def _run_blocks(blocks: Any, inputs: list[Any], rotary: Any) -> Hidden:
    hidden = Hidden(inputs.pop(0))
    text, temb, mask = inputs
    for block in blocks:
        patch = bare_patch(block, Block)
        if patch is not None:
            hidden = patch.advance(hidden, text, temb, rotary, mask)
            continue
        hidden = Hidden(hidden.value())
        hidden = Hidden(
            block(
                hidden_states=hidden.residual,
                encoder_hidden_states=text,
                temb=temb,
                image_rotary_emb=rotary,
                encoder_attention_mask=mask,
            )
        )
    return hidden
