"""LoRAs are trained in our GEMMs, with autocast or not, and a language model's loss holds no fp32 logits."""

import contextlib
import functools
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import Trainer, TrainingArguments

from tests.accuracy import assert_model_accurate
from tests.gpu_checks import is_hopper
from tests.models.family_subjects import EVERY_FAMILY, FALCON, LTX2_IN_FULL, SD15
from tests.models.subjects import DECODERS, Llama, Ltx, OurOps, assert_matches, patched_copy
from tests.models.workflows import assert_gradients_match, each_subject, gradients
from tools.random_models import ltx_transformer

LLAMA = Llama()
FAMILIES = {
    **{each.name: each for each in EVERY_FAMILY if each is not SD15},
    **{name: Llama(**DECODERS[name]) for name in ("gemma3", "olmo2", "granite")},
    "ltx2-in-full": LTX2_IN_FULL,
}
each_family = pytest.mark.parametrize("subject", FAMILIES.values(), ids=FAMILIES)


def with_lora(model, layers, name="default", fp32=True, **options):
    torch.manual_seed(len(name))
    inject_adapter_in_model(
        LoraConfig(
            target_modules=list(layers), init_lora_weights=False, **{"r": 4, "lora_alpha": 6, **options}
        ),
        model,
        name,
    )
    for parameter in model.parameters():
        parameter.data = parameter.data.float() if fp32 and parameter.requires_grad else parameter.data
    return model


def with_two_loras(subject, model, dropout):
    """Some layers have none, some one and some both. The ranks add up to no whole vector."""
    with_lora(model, subject.lora_targets[1:], lora_dropout=dropout)
    with_lora(model, subject.lora_targets[2:5], "second", r=9, use_rslora=True)
    for layer in adapted_layers(model):
        layer.set_adapter(["default", "second"])
    return model


def adapted_layers(model):
    return [each for each in model.modules() if hasattr(each, "lora_A")]


def seeded_gradients(subject, model, device, dtype=None):
    model.zero_grad()
    torch.manual_seed(5)
    with torch.autocast(device, dtype, enabled=dtype is not None):
        output = subject.run(model.train(), device)
    output.float().sin().sum().backward()
    return output.detach(), torch.cat(
        [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    )


@each_subject
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_several_adapters_on_some_layers(k, subject, dropout):
    stock = with_two_loras(subject, subject.build("cpu"), dropout)
    with OurOps() as ops:
        result = seeded_gradients(subject, patched_copy(k, stock), "cpu")
    torch.testing.assert_close(result, seeded_gradients(subject, stock, "cpu"), rtol=1e-3, atol=1e-3)
    assert ops.counts["lora_linear"] == (10 if isinstance(subject, Ltx) else 8)


@each_subject
@pytest.mark.parametrize(("autocast", "fp32"), [(True, True), (False, True), (False, False)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bits_are_as_close_to_fp32_as_stock(k, where, subject, autocast, fp32, dtype):
    stock = with_lora(subject.build(where, dtype), subject.lora_targets, fp32=fp32)
    ours, cast = patched_copy(k, stock), dtype if autocast else None
    with OurOps() as ops:
        results = [seeded_gradients(subject, ours, where, cast)]
    results += [
        seeded_gradients(subject, stock, where, cast),
        seeded_gradients(subject, stock.float(), where),
    ]
    for each in zip(*results, strict=True):
        assert_model_accurate(*each)
    of_ltx = 14 if where == "cuda" else 12  # the text is too short for the CPU's GEMM
    nodes = of_ltx if isinstance(subject, Ltx) else 8
    assert ops.counts["lora_linear"] == ops.counts["lora_linear_backward"] == nodes
    assert ops.counts["norm_rope_qk"] == 2


@each_subject
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_several_adapters_in_sixteen_bits(k, where, subject, dropout):
    """Some matrices are frozen."""
    stock = with_two_loras(subject, subject.build(where, torch.bfloat16), dropout)
    for index, layer in enumerate(adapted_layers(stock)):
        layer.lora_A.float().requires_grad_(index % 3 != 1)
        layer.lora_B.float().requires_grad_(index % 4 != 2)
    with OurOps() as ops:
        ours = seeded_gradients(subject, patched_copy(k, stock), where, torch.bfloat16)
    assert ops.counts["lora_linear_backward"] >= 8
    usual = seeded_gradients(subject, stock, where, torch.bfloat16)
    for each in zip(ours, usual, seeded_gradients(subject, stock.float(), where), strict=True):
        assert_model_accurate(*each)


@each_subject
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=str)
def test_every_module_sees_the_stock_dtypes_under_autocast(k, device, subject, weights):
    def dtypes(model, name):
        seen = []

        def note(module, inputs, keywords, output):
            seen.extend(
                each.dtype
                for each in torch.utils._pytree.tree_leaves((inputs, keywords, output))
                if torch.is_tensor(each)
            )

        with (
            model.get_submodule(name).register_forward_hook(note, with_kwargs=True),
            torch.autocast(device, torch.bfloat16),
        ):
            subject.run(model, device)
        return sorted(seen, key=str)

    stock = subject.build(device, weights)
    ours = patched_copy(k, stock)
    for name, _ in stock.named_modules():
        if ".1." in f"{name}." or "." not in name:
            assert dtypes(ours, name) == dtypes(stock, name), name


@each_subject
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_dropout_and_accumulation(k, subject, reentrant):
    stock = with_lora(subject.build("cpu"), subject.lora_targets, lora_dropout=0.2)
    if isinstance(subject, Ltx):
        stock.proj_in.requires_grad_()
        stock.enable_gradient_checkpointing(
            lambda block, *inputs: torch.utils.checkpoint.checkpoint(block, *inputs, use_reentrant=reentrant)
        )
    results = []
    for model in (patched_copy(k, stock), stock):
        if isinstance(subject, Llama):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(0)
        for length in (2, 3):
            subject.run(model.train(), "cpu", length).sin().mean().backward()
        results.append({name: each.grad for name, each in model.named_parameters()})
    assert_gradients_match(*results)


@each_family
def test_every_family_draws_the_stock_dropout_masks(k, subject):
    """With gradients or without: reentrant checkpointing takes the two passes to be the same."""
    stock = with_lora(subject.build("cpu"), subject.lora_targets, lora_dropout=0.3)
    ours, expected = patched_copy(k, stock), seeded_gradients(subject, stock, "cpu")
    torch.testing.assert_close(seeded_gradients(subject, ours, "cpu"), expected, rtol=1e-3, atol=1e-3)
    torch.manual_seed(5)
    with torch.no_grad():
        assert_matches(subject.run(ours, "cpu"), expected[0])


@pytest.fixture
def norms_autocast_as_on_a_gpu():
    """The CPU's autocast leaves them in 16 bits. Which of them CUDA's widens depends on the release."""

    def in_fp32(op, *args):
        with torch.autocast("cpu", enabled=False):
            return op(*(each.float() if torch.is_tensor(each) else each for each in args))

    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in ("layer_norm", "rms_norm", "group_norm"):
            if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "AutocastCUDA"):
                library.impl(name, functools.partial(in_fp32, getattr(torch.ops.aten, name)), "AutocastCPU")
        with torch.autocast("cpu"):
            assert torch.layer_norm(torch.ones(2).bfloat16(), (2,)).dtype == torch.float32
        yield


@each_family
@pytest.mark.usefixtures("norms_autocast_as_on_a_gpu")
def test_every_family_trains_a_lora_under_autocast(k, subject):
    stock = with_lora(subject.build("cpu", torch.bfloat16), subject.lora_targets)
    with OurOps() as ops:
        ours = seeded_gradients(subject, patched_copy(k, stock), "cpu", torch.bfloat16)
    usual = seeded_gradients(subject, stock, "cpu", torch.bfloat16)
    assert ours[0].dtype == usual[0].dtype
    for each in zip(ours, usual, seeded_gradients(subject, stock.float(), "cpu"), strict=True):
        assert_model_accurate(*each)
    assert bool(ops.counts["lora_linear"] + ops.counts["pack_lora"]) == (subject is not FALCON)


def test_a_frozen_matrix_gets_no_gradient_and_a_trained_base_gets_its_own(k):
    stock = with_lora(LLAMA.build("cpu"), LLAMA.lora_targets[1:])
    attention = stock.model.layers[1].self_attn
    (
        attention.q_proj.requires_grad_(),
        attention.k_proj.lora_A.requires_grad_(False),
        attention.o_proj.requires_grad_(),
    )
    assert_gradients_match(*(gradients(LLAMA, each, "cpu") for each in (patched_copy(k, stock), stock)))


def test_a_recomputed_swiglu_that_autocast_rounds(k):
    """A hook widens the gate, so the down projection's input is no longer what SwiGLU gives."""
    stock = with_lora(LLAMA.build("cpu", torch.bfloat16), LLAMA.lora_targets)
    stock.model.layers[1].mlp.gate_proj.register_forward_hook(lambda module, inputs, output: output.float())
    results = [
        seeded_gradients(LLAMA, each, "cpu", torch.bfloat16) for each in (patched_copy(k, stock), stock)
    ]
    for each in zip(*results, seeded_gradients(LLAMA, stock.float(), "cpu"), strict=True):
        assert_model_accurate(*each)


@pytest.mark.gpu
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_trains_in_our_attention(k, side):
    def run(model):
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True):
            logits = model(tokens, attention_mask=mask).logits[mask]
        trained = [each for each in model.parameters() if each.requires_grad]
        grads = torch.autograd.grad(logits.float().sin().sum(), trained)
        return logits, torch.cat([each.flatten() for each in grads])

    if not is_hopper():
        pytest.skip("needs a Hopper GPU")
    stock = with_lora(Llama(head_dim=64).build("cuda", torch.bfloat16), LLAMA.lora_targets).train()
    tokens = torch.randint(256, (3, 150), device="cuda")
    mask = (torch.arange(150) < torch.tensor([[150], [131], [7]])).cuda()
    mask = mask.flip(1) if side == "left" else mask
    with OurOps() as ops:
        ours = run(patched_copy(k, stock))
    assert ops.counts["attention"] == 2
    for each in zip(ours, run(stock), run(stock.float()), strict=True):
        assert_model_accurate(*each)


def test_cross_attention_takes_our_backward(k, where, monkeypatch):
    monkeypatch.setattr(k.dispatch.rules, "MIN_BACKWARD_QUERIES", 1)
    subject, heads = Ltx(), {"attention_head_dim": 64, "num_attention_heads": 1}
    stock = with_lora(ltx_transformer("tiny", where, torch.bfloat16, **heads), subject.lora_targets)
    with OurOps() as ops:
        ours = seeded_gradients(subject, patched_copy(k, stock), where, torch.bfloat16)
    assert ops.counts["attention_backward"] == 4  # the video is as short as a text
    usual = seeded_gradients(subject, stock, where, torch.bfloat16)
    for each in zip(ours, usual, seeded_gradients(subject, stock.float(), where), strict=True):
        assert_model_accurate(*each)


def test_second_derivatives(k):
    stock, results = with_lora(LLAMA.build("cpu"), LLAMA.lora_targets), []
    for model in (patched_copy(k, stock), stock):
        trained, tokens = [each for each in model.parameters() if each.requires_grad], LLAMA.prompt("cpu")
        with sdpa_kernel(SDPBackend.MATH):
            first = torch.autograd.grad(model(tokens, labels=tokens).loss, trained, create_graph=True)
        results.append(torch.autograd.grad(sum(each.square().sum() for each in first), trained))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    "case", ["plain", "ignored", "count", "shifted", "all ignored", "tuple", "own function"]
)
def test_the_loss(k, device, case):
    stock, tokens = LLAMA.build(device).requires_grad_(), LLAMA.prompt(device)
    options = {
        "labels": tokens.masked_fill(
            tokens < (256 if case == "all ignored" else 60), 7 if case == "ignored" else -100
        ),
        **{
            "ignored": {"ignore_index": 7},
            "count": {"num_items_in_batch": torch.tensor(100)},
            "shifted": {"shift_labels": tokens.flip(1)},
            "tuple": {"return_dict": False},
        }.get(case, {}),
    }
    ours, results = patched_copy(k, stock), []
    for model in (ours, stock):
        if case == "own function":
            model.loss_function = lambda logits, labels, **_: logits.square().mean()
        with OurOps() as ops:
            output = model(tokens, **options)
        assert ops.counts["cross_entropy"] == (model is ours and case != "own function")
        (output[0] + output[1].sin().mean()).backward()
        results.append(
            (output[0], output[1], model.lm_head.weight.grad, model.model.embed_tokens.weight.grad)
        )
        results[-1] += (float(len(output)),)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    "case", ["plain", "gemma2", "granite", "autocast", "adapted head", "saved with hooks", "last tokens"]
)
def test_the_logits_may_be_changed_in_place_before_backward(k, device, case):
    def run(model):
        with torch.autocast(device, torch.float16, enabled=case == "autocast"), saving():
            outputs = model(tokens, labels=tokens[:, -kept:], logits_to_keep=kept)
        outputs.logits.div_(0.25)
        outputs.loss.backward(retain_graph=True)
        (outputs.loss + outputs.logits.sin().mean()).backward()
        return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}

    def saving():
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
        return hooks if case == "saved with hooks" else contextlib.nullcontext()

    stock, tokens = Llama(**DECODERS.get(case, {})).build(device).requires_grad_(), LLAMA.prompt(device)
    kept = 5 if case == "last tokens" else 0
    if case == "adapted head":
        with_lora(stock, ["lm_head", "q_proj"])
    with OurOps() as ops:
        result = run(patched_copy(k, stock))
    assert ops.counts["cross_entropy_backward"] == 2
    tolerance = 2e-2 if case == "autocast" else 1e-4
    torch.testing.assert_close(result, run(stock), rtol=tolerance, atol=tolerance)


def test_the_loss_copies_no_logits_and_holds_no_weight_after_backward(k):
    model, tokens = patched_copy(k, with_lora(LLAMA.build("cpu"), ["q_proj"])), LLAMA.prompt("cpu")
    outputs = model(tokens, labels=tokens)
    loss, logits = outputs.loss, weakref.ref(outputs.logits.untyped_storage())
    head = weakref.ref(model.lm_head.weight)
    del outputs, model
    assert logits() is not None
    loss.backward()
    assert (logits(), head()) == (None, None)


def test_backward_keeps_less_than_half_of_what_stock_does(k):
    def saved_bytes(model):
        storages, tokens = {}, LLAMA.prompt("cpu", 9)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: storages.setdefault(x.untyped_storage(), x), lambda x: x
        ):
            model(tokens, labels=tokens)
        own = {each.untyped_storage() for each in model.parameters()}
        return sum(each.nbytes() for each in storages.keys() - own)

    stock = with_lora(LLAMA.build("cpu", torch.bfloat16), LLAMA.lora_targets).train()
    assert saved_bytes(patched_copy(k, stock)) < 0.5 * saved_bytes(stock)


def test_backward_keeps_one_tensor_between_two_layers(k):
    model, tokens = patched_copy(k, with_lora(LLAMA.build("cpu"), LLAMA.lora_targets)), LLAMA.prompt("cpu")
    with OurOps() as ops:
        model(tokens)
    assert (ops.counts["rmsnorm"], ops.counts["add_rmsnorm"]) == (3, 2)


@pytest.mark.parametrize("precision", ["fp32", "bf16", pytest.param("fp16", marks=pytest.mark.gpu)])
def test_trainer(k, tmp_path, precision):
    device = "cuda" if precision == "fp16" else "cpu"
    base = LLAMA.build(device, {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32))
    stock, losses = (
        get_peft_model(base, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")),
        [],
    )
    data = [
        {"input_ids": each, "labels": each.masked_fill(each < 50, -100)}
        for each in torch.randint(256, (8, 24))
    ]
    for model in (patched_copy(k, stock), stock):
        arguments = TrainingArguments(
            tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=6,
            learning_rate=1e-2, logging_steps=1, save_strategy="no", use_cpu=device == "cpu",
            bf16=precision == "bf16", fp16=precision == "fp16",
        )  # fmt: skip
        trainer = Trainer(model, arguments, train_dataset=data)
        with OurOps() as ops:
            trainer.train()
        assert ops.counts["cross_entropy_backward"] == (0 if model is stock else 12)
        losses.append([each["loss"] for each in trainer.state.log_history if "loss" in each])
        trainer.accelerator.state._reset_state(reset_partial_state=True)
    assert losses[0][-1] < losses[0][0] - 0.1
    assert losses[0] == pytest.approx(losses[1], rel=1e-3 if precision == "fp32" else 1e-2)
