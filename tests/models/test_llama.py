import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.accuracy import assert_model_accurate
from tests.gpu_checks import is_hopper
from tests.models.smollm2 import load_slice
from tests.models.subjects import Llama, assert_matches, counted, patched_copy
from tools.local import REPO_ID
from tools.random_models import causal_lm

WINDOW = {"sliding_window": 5}
SUBJECTS = {
    "llama": Llama(),
    "llama-biased": Llama(attention_bias=True, mlp_bias=True),
    "mistral": Llama("mistral", **WINDOW),
    "qwen2": Llama("qwen2", use_sliding_window=True, max_window_layers=1, **WINDOW),
    "qwen3": Llama("qwen3", head_dim=32),
}
each_subject = pytest.mark.parametrize("subject", SUBJECTS.values(), ids=SUBJECTS)


def generate(model, prompt, mask=None, **options):
    if mask is None:
        mask = torch.ones_like(prompt)
        mask[0, :4] = 0  # left padding
    torch.manual_seed(0)
    options = {"max_new_tokens": 6, "pad_token_id": 0, "disable_compile": True, **options}
    return model.generate(
        prompt, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options
    )


@each_subject
def test_prefill_runs_on_fused_ops_and_matches_stock(k, device, subject):
    stock = subject.build(device)
    ours = patched_copy(k, stock)
    result, ops = counted(lambda: subject.run(ours, device))
    assert_matches(result, subject.run(stock, device))
    rope = "norm_rope_qk" if subject.family == "qwen3" else "rope_qk"
    # A model this small keeps PyTorch's products on a GPU.
    if device == "cpu":
        assert [ops[name] for name in ("rmsnorm", "linear", "linear_glu", rope)] == [5, 4, 2, 2]
    else:
        norms = [1, 4] if subject.config.get("mlp_bias") else [3, 2]  # with no bias, cuBLAS adds the MLP's
        assert [ops[name] for name in ("rmsnorm", "add_rmsnorm", "swiglu", rope)] == [*norms, 2, 2]


@each_subject
@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True}, {"num_beams": 2}, {"cache_implementation": "static"}],
    ids=["greedy", "sampling", "beams", "static"],
)
def test_generation(k, device, subject, options):
    stock = subject.build(device)
    ours, expected = (
        generate(model, subject.prompt(device), **options) for model in (patched_copy(k, stock), stock)
    )
    assert torch.equal(ours.sequences, expected.sequences)
    assert_matches(ours.logits, expected.logits)


@each_subject
@torch.no_grad()
def test_bf16_decoding_is_as_close_to_fp32_as_stock(k, device, subject):
    def logits(model):
        tokens = subject.prompt(device)
        steps = [model(tokens[:, :12], use_cache=True)]
        cache = steps[0].past_key_values
        steps += [model(tokens[:, at : at + 1], None, None, cache) for at in range(12, tokens.shape[1])]
        return torch.cat([step.logits for step in steps], dim=1)

    stock = subject.build(device, torch.bfloat16)
    assert_model_accurate(logits(patched_copy(k, stock)), logits(stock), logits(stock.float()))


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("cache", ["dynamic", "static", "padded"])
def test_prefill_and_decode_take_our_attention(k, device, family, head_dim, cache):
    """Every model is made to write the same text, so that the steps' logits can be compared."""
    subject = Llama(family, head_dim=head_dim, **({"sliding_window": 24} if family == "mistral" else {}))
    stock, prompt = subject.build(device, torch.bfloat16), subject.prompt(device)

    def logits(model):
        mask = torch.ones_like(prompt)
        mask[0, :4] = cache != "padded"
        options = {"cache_implementation": "static"} if cache == "static" else {}
        result = generate(model, prompt, mask, prefix_allowed_tokens_fn=lambda _, ids: [len(ids)], **options)
        return torch.stack(result.logits)

    ours = patched_copy(k, stock)
    result, ops = counted(lambda: logits(ours))
    assert_model_accurate(result, logits(stock), logits(stock.float()))
    if device == "cpu" or is_hopper():
        assert ops["attention"] in ([10, 12] if (cache, family) == ("static", "mistral") else [12])


@each_subject
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}], ids=["dynamic", "static"])
@pytest.mark.parametrize("padded", [False, True])
def test_as_attn_implementation(k, device, subject, options, padded, tmp_path):
    stock, prompt = subject.build(device), subject.prompt(device)
    stock.save_pretrained(tmp_path)
    ours = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=REPO_ID, allow_all_kernels=True)
    mask = None if padded else torch.ones_like(prompt)
    result, ops = counted(lambda: generate(ours.to(device), prompt, mask, **options))
    assert ops == {"attention": 12}
    assert_matches(result.logits, generate(stock, prompt, mask, **options).logits)


@pytest.mark.parametrize("argument", [{"dropout": 0.1}, {"softcap": 30.0}, {"s_aux": torch.ones(2)}])
def test_the_attention_function_refuses_what_it_would_ignore(k, argument):
    x = torch.ones(1, 2, 3, 8)
    with pytest.raises(ValueError, match=f"^{next(iter(argument))} "):
        k.flash_attn_forward(torch.nn.Module(), x, x, x, None, **argument)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen2"])
@torch.no_grad()
def test_true_widths(k, family):
    stock = causal_lm("8b", "cuda", torch.bfloat16, family, num_hidden_layers=2, vocab_size=256)
    ours, prompt = patched_copy(k, stock), torch.randint(256, (1, 1111), device="cuda")
    result, ops = counted(lambda: ours(prompt).logits)
    if is_hopper():
        assert [ops[name] for name in ("linear_qkv", "attention", "linear_glu", "linear")] == [2, 2, 2, 0]
    assert_model_accurate(result, stock(prompt).logits, stock.float()(prompt).logits)


@torch.no_grad()
def test_hidden_states_and_attention_weights_are_reported_and_not_overwritten(k, device):
    subject = Llama(attn_implementation="eager")
    stock = subject.build(device)
    flags = {"output_hidden_states": True, "output_attentions": True}
    ours, expected = (model(subject.prompt(device), **flags) for model in (patched_copy(k, stock), stock))
    assert len(ours.attentions) == 2
    assert_matches((ours.hidden_states, ours.attentions), (expected.hidden_states, expected.attentions))


@torch.no_grad()
def test_fp32_norm_weights_in_a_bf16_model_give_the_stock_dtype(k, device):
    stock = Llama().build(device, torch.bfloat16)
    stock.model.norm.float()
    x = torch.randn(2, 5, 64, device=device, dtype=torch.bfloat16)
    torch.testing.assert_close(patched_copy(k, stock).model.norm(x), stock.model.norm(x), rtol=2**-7, atol=0)


def test_another_activation_is_left_alone(k, device):
    subject = Llama(hidden_act="relu")
    stock, ours = subject.build(device), subject.build(device)
    assert "its activation is ReLU, not SiLU" in str(k.patch(ours))
    assert_matches(subject.run(ours, device), subject.run(stock, device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@torch.no_grad()
def test_real_smollm2_layers(k, device, dtype):
    stock, hidden_states = load_slice(device)

    def run(model):
        return model(inputs_embeds=hidden_states.to(model.dtype)).last_hidden_state

    expected = run(stock)
    for parameter in stock.parameters():  # the rotary frequencies stay fp32, as from_pretrained leaves them
        parameter.data = parameter.data.to(dtype)
    assert_model_accurate(run(patched_copy(k, stock)), run(stock), expected)


@each_subject
@pytest.mark.parametrize("where", ["argument", "config"])
def test_attention_that_is_not_causal(k, device, subject, where):
    stock = subject.build(device)
    causal, options = subject.run(stock, device), {"is_causal": False} if where == "argument" else {}
    if where == "config":
        stock.config.is_causal = False
    expected = subject.run(stock, device, **options)
    assert not torch.allclose(expected, causal, atol=1e-2)
    assert_matches(subject.run(patched_copy(k, stock), device, **options), expected)
