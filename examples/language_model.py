"""A causal language model and its tokenizer, from a checkpoint or with random weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .checkpoints import Checkpoint
from .runtime import Runtime

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class LanguageModel:
    model: Any
    tokenizer: Any  # None with random weights, which read bytes and write token ids

    @classmethod
    def pretrained(cls, checkpoint: Checkpoint, runtime: Runtime) -> "LanguageModel":
        from transformers import AutoModelForCausalLM, AutoTokenizer

        tokenizer = checkpoint.load(AutoTokenizer)
        # By default transformers 5.27 fetches other kernels from the Hub, and offline `train()` then raises.
        model = checkpoint.load(AutoModelForCausalLM, dtype=runtime.dtype, use_kernels=False)
        return cls(model.to(runtime.device), tokenizer)

    @classmethod
    def random(cls, size: str, runtime: Runtime) -> "LanguageModel":
        from tools.random_models import causal_lm

        return cls(causal_lm(size, runtime.device, runtime.dtype), None)

    def encode(self, prompt: str) -> Tensor:
        """`[1, tokens]`, as a user's message if the model is a chat model."""
        if self.tokenizer is None:
            ids = list(prompt.encode())
        elif self.tokenizer.chat_template:
            messages = [{"role": "user", "content": prompt}]
            ids = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        else:
            ids = self.tokenizer.encode(prompt)
        return torch.tensor([ids], device=self.model.device)

    def decode(self, ids: list[int]) -> str:
        if self.tokenizer is None:
            return " ".join(map(str, ids))
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def generate(self, prompts: Tensor, **options: Any) -> list[list[int]]:
        """The new tokens of each row, up to its end-of-text token. Greedy unless `options` say otherwise."""
        end = self.model.generation_config.eos_token_id
        end_ids = [end] if isinstance(end, int) else end or []
        settings = {"do_sample": False, "pad_token_id": next(iter(end_ids), None), **options}
        output = self.model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings)
        replies = []
        for row in output[:, prompts.shape[1] :].tolist():
            length = next((place + 1 for place, token in enumerate(row) if token in end_ids), len(row))
            replies.append(row[:length])
        return replies
