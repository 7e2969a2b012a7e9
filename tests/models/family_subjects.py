"""A tiny real model of each further family, behind the interface of `subjects`."""

import copy

import torch

from tests.accuracy import assert_model_accurate
from tests.models.subjects import assert_matches, counted, patched_copy
from tools.random_models import family_model

DIFFUSERS_LORA = ("to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2")


def noise_for(model, device):
    """Draws the same values for every dtype and device."""
    generator = torch.Generator().manual_seed(1)
    return lambda *shape: torch.randn(shape, generator=generator).bfloat16().to(device, model.dtype)


class Subject:
    def __init__(self, name, **config):
        self.name, self.config = name, config

    def __repr__(self):
        return "-".join([self.name, *(f"{key}={value}" for key, value in self.config.items())])

    def build(self, device, dtype=torch.float32):
        return family_model(self.name, device, dtype, tiny=True, **self.config)


class Flux(Subject):
    lora_targets = (*DIFFUSERS_LORA, "add_k_proj", "to_add_out", "proj_mlp", "proj_out", "norm1.linear")
    text_tokens = 20

    def run(self, model, device, length=3, batch=2, **extras):
        new = noise_for(model, device)
        grid = torch.cartesian_prod(torch.arange(1), torch.arange(length * 2), torch.arange(6))
        return model(
            hidden_states=new(batch, len(grid), 8),
            encoder_hidden_states=new(batch, self.text_tokens, 32),
            pooled_projections=new(batch, 16),
            timestep=torch.tensor([0.25, 0.125], device=device)[:batch],
            guidance=torch.tensor([0.0625, 0.5], device=device)[:batch],
            img_ids=grid.to(device),
            txt_ids=torch.arange(self.text_tokens * 3, device=device).view(-1, 3) % 7,
            **extras,
        ).sample


class Ltx2(Subject):
    lora_targets = DIFFUSERS_LORA

    def run(self, model, device, length=3, per_token=False, **extras):
        new = noise_for(model, device)
        tokens, sigma = length * 12, torch.tensor([250.0, 700.0], device=device)
        mask = (torch.arange(18) % 3 < torch.tensor([[1], [2]])).to(device)
        outputs = model(
            hidden_states=new(2, tokens, 8),
            audio_hidden_states=new(2, 17, 8),
            encoder_hidden_states=new(2, 18, 32),
            audio_encoder_hidden_states=new(2, 18, 32),
            timestep=new(2, tokens).float().abs() * 300 if per_token else sigma,
            audio_timestep=sigma,
            sigma=sigma,
            encoder_attention_mask=mask,
            audio_encoder_attention_mask=mask.flip(0),
            num_frames=length,
            height=3,
            width=4,
            audio_num_frames=17,
            return_dict=False,
            **extras,
        )
        return torch.cat(outputs, dim=1)


class Wan(Subject):
    lora_targets = (*DIFFUSERS_LORA, "add_k_proj", "proj_out")

    def run(self, model, device, length=3, batch=2, per_token=False, **extras):
        new, config = noise_for(model, device), model.config
        timestep = torch.tensor([250.0, 700.0], device=device)[:batch]
        if per_token:  # the first frame is given
            timestep = timestep[:, None] * (torch.arange(length * 12, device=device) >= 12)
        if config.image_dim:
            extras["encoder_hidden_states_image"] = new(batch, 35, 32)
        if "vace_layers" in config:
            extras["control_hidden_states"] = new(batch, config.vace_in_channels, length, 6, 8)
        text = new(batch, 512 if config.image_dim else 33, 32)
        return model(new(batch, config.in_channels, length, 6, 8), timestep, text, **extras)[0]


class QwenImage(Subject):
    lora_targets = (*DIFFUSERS_LORA, "add_k_proj", "to_add_out", "img_mod.1")
    text_tokens = 20

    def run(self, model, device, length=3, batch=2, **extras):
        """An edit model gets a reference image too."""
        new, shapes = (
            noise_for(model, device),
            [(1, length * 2, 6), (1, 3, 5)][: 1 + model.config.zero_cond_t],
        )
        mask = torch.arange(self.text_tokens) % 3 < torch.tensor([[1], [2]])
        extras.setdefault("encoder_hidden_states_mask", mask[:batch].to(device))
        return model(
            hidden_states=new(batch, sum(height * width for _, height, width in shapes), 16),
            encoder_hidden_states=new(batch, self.text_tokens, 32),
            timestep=torch.tensor([0.25, 0.125], device=device)[:batch],
            img_shapes=[shapes] * batch,
            **extras,
        )[0]


class Flux2(Subject):
    lora_targets = (
        "to_q",
        "to_k",
        "to_v",
        "to_out.0",
        "add_k_proj",
        "to_add_out",
        "linear_in",
        "linear_out",
        "to_qkv_mlp_proj",
        "single_transformer_blocks.0.attn.to_out",
    )
    text_tokens = 20

    def call(self, model, device, length=3, batch=2, **extras):
        new = noise_for(model, device)
        grid = torch.cartesian_prod(*(torch.arange(size) for size in (1, length * 2, 6, 1)))
        return model(
            hidden_states=new(batch, len(grid), 16),
            encoder_hidden_states=new(batch, self.text_tokens, 32),
            timestep=torch.tensor([0.25, 0.125], device=device)[:batch],
            guidance=torch.tensor([0.0625, 0.5], device=device)[:batch],
            img_ids=grid.to(device)[None],
            txt_ids=torch.arange(self.text_tokens * 4, device=device).view(1, -1, 4) % 7,
            **extras,
        )

    def run(self, *args, **kwargs):
        return self.call(*args, **kwargs)[0]


class Dit(Subject):
    lora_targets = (*DIFFUSERS_LORA, "norm1.linear")

    def run(self, model, device, length=3, **extras):
        latents = noise_for(model, device)(2, 4, 4 * length, 4 * length)
        timestep, labels = torch.tensor([[250, 700], [3, 1000]], device=device)
        return model(latents, timestep, labels, **extras).sample


class UNet(Subject):
    lora_targets = DIFFUSERS_LORA

    def run(self, model, device, length=3, **extras):
        new = noise_for(model, device)
        if model.config.addition_embed_type:
            extras["added_cond_kwargs"] = {"text_embeds": new(2, 16), "time_ids": new(2, 6)}
        timestep = torch.tensor([250, 700], device=device)
        return model(new(2, 4, 4 * length, 12), timestep, new(2, 19, 32), **extras).sample


class LanguageModel(Subject):
    @property
    def lora_targets(self):
        return (
            ("query_key_value", "dense", "dense_h_to_4h") if self.name == "falcon" else ("q_proj", "up_proj")
        )

    def prompt(self, device, length=3):
        return torch.randint(256, (2, 7 * length), generator=torch.Generator().manual_seed(1)).to(device)

    def run(self, model, device, length=3, **extras):
        """A prefill and, outside training, one decoding step."""
        prompt = self.prompt(device, length)
        if model.training:
            return model(prompt, **extras).logits
        prefill = model(prompt[:, :-1], use_cache=True, **extras)
        step = model(prompt[:, -1:], past_key_values=prefill.past_key_values, **extras)
        return torch.cat([prefill.logits, step.logits], dim=1)


class Autoencoder(Subject):
    def run(self, model, device):
        latents = model.encode(noise_for(model, device)(1, 3, 9, 32, 32)).latent_dist.mean
        return model.decode(latents).sample


VAE = Autoencoder("ltx-vae-0.9.0")
FLUX, LTX2, DIT = Flux("flux"), Ltx2("ltx2"), Dit("dit")
LTX2_IN_FULL = Ltx2(
    "ltx2",
    gated_attn=True,
    audio_gated_attn=True,
    cross_attn_mod=True,
    audio_cross_attn_mod=True,
    perturbed_attn=True,
)
WAN, WAN_I2V, VACE = Wan("wan"), Wan("wan-i2v"), Wan("wan-vace")
QWEN_IMAGE, QWEN_EDIT = QwenImage("qwen-image"), QwenImage("qwen-image", zero_cond_t=True)
FLUX2 = Flux2("flux2")
SD15, SDXL = UNet("sd15"), UNet("sdxl")
FALCON, GEMMA = LanguageModel("falcon"), LanguageModel("gemma")
DIFFUSION = (FLUX, LTX2, WAN_I2V, VACE, QWEN_EDIT, FLUX2, DIT, SD15, SDXL)
EVERY_FAMILY = (*DIFFUSION, FALCON, GEMMA)


@torch.no_grad()
def ops_of_a_match(k, subject, change=lambda model: None, **extras):
    """Changes a stock and a patched fp32 model alike, compares them, and returns our ops by name."""
    stock = subject.build("cpu")
    ours = patched_copy(k, stock)
    for model in (stock, ours):
        torch.manual_seed(2)
        change(model)
    torch.manual_seed(3)
    result, ops = counted(lambda: subject.run(ours, "cpu", **extras))
    torch.manual_seed(3)
    assert_matches(result, subject.run(stock, "cpu", **extras))
    return ops


@torch.no_grad()
def counts_in_bf16(k, subject, device="cpu", change=lambda model: None, **extras):
    """Holds a patched bf16 model to the accuracy rule, and returns what its report counts."""
    stock = subject.build(device, torch.bfloat16)
    change(stock)
    ours = copy.deepcopy(stock)
    with k.patch(ours, strict=True).counting() as counts:
        result = subject.run(ours, device, **extras)
    usual = subject.run(stock, device, **extras)
    assert_model_accurate(result, usual, subject.run(stock.float(), device, **extras))
    return counts
