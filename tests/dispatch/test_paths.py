"""Which kernel paths a patched model takes, on made-up GPUs: the weights stay on the CPU."""

import dataclasses
import pickle
from types import SimpleNamespace

import pytest
import torch
from transformers.models.llama import modeling_llama

from tests.gpu_checks import make_up_gpus
from tests.models.subjects import Llama, counted
from tests.patching.test_rollback import interrupt
from tests.runtime.test_replayed_blocks import LTX, replays, warm_model  # noqa: F401

LLAMA = Llama()
GPU, OTHER_GPU = torch.device("cuda", 0), torch.device("cuda", 1)


@pytest.fixture
def paths(k, monkeypatch):
    """A Hopper card and an A100, with no choice made."""
    cards = [
        SimpleNamespace(name="Hopper", major=9, minor=0, uuid="first"),
        SimpleNamespace(name="Ampere", major=8, minor=0, uuid="second"),
    ]
    make_up_gpus(k, monkeypatch, *cards)
    monkeypatch.setattr(k.patching.plan, "_kernel_failure", lambda gpu: None)
    return k.dispatch.paths


@pytest.fixture
def place(k, paths, monkeypatch):
    """Says where every target's weights are; at first, on `GPU`."""

    def place(*gpus):
        monkeypatch.setattr(k.patching.plan, "gpus_of", lambda found: list(gpus))

    place(GPU)
    return place


@pytest.fixture
def optional_mlp(k, paths, monkeypatch):
    monkeypatch.setitem(paths.PROVEN_ON, "mlp", ())
    llama = k.models.transformers.decoders.FAMILY
    mlps = {name: patch for name, patch in llama.own.items() if name.endswith("MLP")}
    monkeypatch.setattr(k.api, "FAMILIES", (dataclasses.replace(llama, own=mlps, path="mlp"), llama))


def skipped(k, **options):
    return {(each.kind, each.detail) for each in k.patch(LLAMA.build("cpu"), strict=True, **options).skipped}


@pytest.mark.usefixtures("optional_mlp")
def test_a_patch_needs_its_path_on_every_gpu(k, paths, place):
    off = {("LlamaMLP", "off on this GPU, unless it wins in paths=selftest()")}
    assert skipped(k) == off
    paths.choose(GPU, {"mlp": True})
    assert not skipped(k)
    place(GPU, OTHER_GPU)
    assert skipped(k) == off
    place()
    assert not skipped(k)


@pytest.mark.usefixtures("optional_mlp")
def test_strict_never_minds_a_skip_reason_on_an_optional_path(k, paths, place, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x)
    place()
    assert skipped(k) == {("LlamaMLP", "its class has been modified")}
    paths.PROVEN_ON["mlp"] = (9,)
    place(GPU)
    assert skipped(k) == {("LlamaMLP", "its class has been modified")}


@pytest.mark.parametrize("path", ["vae", "group_norm", "backward", "qr", "attention", "product"])
def test_only_the_tensor_core_paths_wait_for_a_selftest_on_other_cards(paths, path):
    assert paths.takes(path, GPU)
    assert paths.takes(path, OTHER_GPU) == (path not in ("attention", "product"))


@pytest.fixture
def made_up(k, paths, place):
    """A result with, for each named path, its probes' speeds or states."""
    module = k.diagnostics.result

    def outcome(path, value):
        if isinstance(value, str):
            return module.Outcome(path, "a probe", value, "a reason")
        return module.Outcome(path, "a probe", "passed", errors=(1e-3, 2e-3), seconds=(1e-4, value * 1e-4))

    def made_up(device=GPU, **probes):
        outcomes = [outcome(path, value) for path, values in probes.items() for value in values]
        return module.Selftest(module.Origin.of(device), {"torch": "2.13"}, tuple(outcomes))

    return made_up


@pytest.mark.parametrize(
    ("probes", "on_hopper", "elsewhere"),
    [
        ([1.2, 0.97], True, True),
        ([1.01, 0.97], False, False),
        ([3.0, 0.9], False, False),
        ([2.0, "FAILED", "skipped"], False, False),
        ([0.5, "not run"], False, False),
        ([2.0, "not run"], True, False),
        (["not run"], True, False),
        ([], True, False),
    ],
    ids=str,
)
def test_a_path_must_pass_and_win_or_keeps_its_default(
    k, paths, place, made_up, probes, on_hopper, elsewhere
):
    place(GPU, OTHER_GPU)
    for gpu in (GPU, OTHER_GPU):
        k.patch(LLAMA.build("cpu"), strict=True, paths=made_up(gpu, rows=[0.5], attention=probes))
    assert (paths.takes("attention", GPU), paths.takes("attention", OTHER_GPU)) == (on_hopper, elsewhere)


@pytest.mark.usefixtures("optional_mlp")
def test_the_choice_is_reported_and_lasts_until_the_next(k, paths, made_up):
    result = made_up(mlp=[2.0], product=[0.5])
    assert "As paths=, this switches on mlp; off product." in str(result)
    assert "product a probe passed 1.0e-03 2.0e-03 100 50 0.50x" in " ".join(str(result).split())
    assert paths.takes("product", GPU)
    for options in ({"paths": result}, {}):
        report = k.patch(LLAMA.build("cpu"), **options)
        assert "On cuda:0, selftest() switched on mlp; off product." in str(report)
        assert not report.skipped
    assert not paths.takes("mlp", OTHER_GPU)
    made_up(attention=[0.5]).apply()
    assert [paths.takes(each, GPU) for each in ("mlp", "product", "attention")] == [False, True, False]


def test_a_result_of_the_cpu_switches_nothing(k, paths, place, made_up):
    result = made_up(torch.device("cpu"), rows=["passed"], attention=["FAILED"])
    with pytest.raises(ValueError, match=r'^paths comes from the CPU, .* run selftest\("cuda:0"\)'):
        k.patch(LLAMA.build("cpu"), paths=result)
    place()
    assert not skipped(k, paths=result)
    assert not paths.choices()


@pytest.mark.parametrize(
    "change", [{"uuid": "third"}, {"device": torch.device("cuda", 2)}, {"build": "_older"}], ids=str
)
def test_a_result_from_elsewhere_is_refused(k, paths, made_up, change):
    result = pickle.loads(pickle.dumps(made_up(product=[0.5])))
    result = dataclasses.replace(result, origin=result.origin._replace(**change))
    for use in (result.apply, lambda: skipped(k, paths=result)):
        with pytest.raises(ValueError, match=r"^paths comes from another card or build"):
            use()
    assert not paths.choices()


def test_a_result_for_another_gpu_or_none_at_all_is_refused(k, paths, made_up):
    with pytest.raises(ValueError, match=r"^paths comes from cuda:1 \(Ampere, sm_80\), but .* on cuda:0"):
        skipped(k, paths=made_up(OTHER_GPU, product=[2.0]))
    for wrong in (k.selftest, {"product": True}, "attention", False):
        with pytest.raises(TypeError, match=r"^paths must be a result"):
            skipped(k, paths=wrong)
    assert not paths.choices()


def test_a_failed_patch_undoes_its_choice(k, paths, made_up, monkeypatch):
    made_up(attention=[0.5]).apply()
    with pytest.raises(ValueError, match="rows FAILED"):
        skipped(k, paths=made_up(rows=["FAILED"]))
    interrupt(k, monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        skipped(k, paths=made_up(product=[0.5]))
    assert paths.choices() == {GPU: {"attention": False}}


@pytest.mark.parametrize("path", ["rows", "decode_attention", "matrix_vector"])
@pytest.mark.parametrize("gpus", [[GPU], []], ids=["on the GPU", "offloaded"])
def test_a_failed_path_with_no_switch_leaves_the_stock_model(k, place, made_up, path, gpus):
    place(*gpus)
    model = LLAMA.build("cpu")
    k.patch(model)
    for options in ({"paths": made_up(**{path: ["FAILED"]})}, {}):
        with pytest.warns(UserWarning, match=rf"{path} FAILED in selftest\(\) on cuda:0"):
            assert not k.patch(model, **options).patched
        assert not counted(lambda: model.generate(LLAMA.prompt("cpu"), max_new_tokens=3))[1]
    place(OTHER_GPU)
    assert not skipped(k)


def test_apply_warns_of_a_failure_and_patch_remembers_it(k, made_up):
    with pytest.warns(UserWarning, match=r"^rows FAILED on cuda:0"):
        made_up(rows=["FAILED"]).apply()
    with pytest.raises(ValueError, match="rows FAILED"):
        skipped(k)


@pytest.mark.parametrize(
    ("probes", "reason"),
    [({"fp8": ["FAILED"]}, "it FAILED"), ({"product": [0.5]}, "it needs the product path")],
)
def test_fp8_goes_with_its_kernels(k, made_up, probes, reason):
    model = LTX.build("cpu", torch.bfloat16)

    def fp8_ops():
        return [name for name in counted(lambda: LTX.run(model, "cpu"))[1] if "fp8" in name]

    k.patch(model, fp8=True, strict=True, paths=made_up(fp8=[0.5], product=[2.0]))
    assert fp8_ops()
    with pytest.warns(UserWarning, match=f"^FP8 is skipped: {reason}"):
        assert k.patch(model, fp8=True, paths=made_up(**probes)).patched
    assert not fp8_ops()


def test_a_gemm_that_is_switched_on_still_needs_the_hardware(k, paths, made_up):
    rules = k.dispatch.rules
    paths._majors[OTHER_GPU] = 7
    half, brain = (
        SimpleNamespace(is_cuda=True, device=OTHER_GPU, dtype=dtype)
        for dtype in (torch.float16, torch.bfloat16)
    )
    assert not rules.takes_our_gemm(half, 4096, 4096)
    made_up(OTHER_GPU, product=[2.0]).apply()
    with torch.no_grad():
        assert rules.takes_our_gemm(half, 4096, 4096)
        assert not rules.takes_our_gemm(brain, 4096, 4096)
        assert not rules.takes_8_bits("fp8", half, 4096, 4096)


@pytest.mark.parametrize("major", [7, 8, 9, 10, 12])
@torch.no_grad()
def test_every_card_takes_int8_but_sm_100_only_if_it_wins(k, paths, made_up, major):
    rules, half = k.dispatch.rules, SimpleNamespace(is_cuda=True, device=OTHER_GPU, dtype=torch.float16)
    paths._majors[OTHER_GPU] = major
    assert rules.takes_8_bits("int8", half, 4096, 4096) == (major != 10)
    assert (rules.format_skip_reason("int8", OTHER_GPU) is None) == (major != 10)
    assert major == 9 or "int8=True" in rules.format_skip_reason("fp8", OTHER_GPU)
    for probes, is_taken in (([2.0], True), (["FAILED"], False)):
        paths.choose(OTHER_GPU, made_up(OTHER_GPU, int8=probes).verdicts)
        assert rules.takes_8_bits("int8", half, 4096, 4096) == is_taken


def test_compiled_code_follows_the_choice(k, paths, made_up):
    call = torch.compile(lambda x: x + paths.takes("product", GPU), backend="eager", fullgraph=True)
    for speed in (2.0, 0.5, 2.0):
        made_up(product=[speed]).apply()
        assert call(torch.zeros(())) == (speed > 1)


@pytest.mark.usefixtures("where")
def test_a_graph_does_not_outlive_the_choice(k, device, replays, monkeypatch):  # noqa: F811
    monkeypatch.setattr(k.dispatch.paths, "_chosen", {})
    model = warm_model(k, device)
    k.dispatch.paths.choose(GPU, {"qr": False})
    LTX.run(model, device)
    assert [graph() for graph in replays] == [None]
    LTX.run(model, device), LTX.run(model, device)
    k.dispatch.paths.choose(GPU, {"qr": False})
    LTX.run(model, device)
    assert len(replays) == 3
    assert replays[1]() is replays[2]() is not None
