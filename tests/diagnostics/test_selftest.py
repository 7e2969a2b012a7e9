"""`selftest()` and its command. tests/dispatch/test_paths.py has what `patch` makes of a result."""

import contextlib
import importlib
import itertools
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.models.subjects import Ltx, counted
from tests.packaging.commands import python
from tools import PROJECT_ROOT

CPU = torch.device("cpu")
SCRIPT = """
from tools.local import load_kernels
print(load_kernels().selftest("cpu"))
"""


def children():
    return {pid for file in Path("/proc/self/task").glob("*/children") for pid in file.read_text().split()}


def test_the_cpu_references_pass_from_a_script_with_no_main_guard(k, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT + "open('runs', 'a').write('once')")
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "torch.py").write_text("raise ImportError('not on the path of the script')")
    env = {"PYTHONPATH": PROJECT_ROOT, "LTX_KERNELS_BUILD": Path(k.__file__).parent}
    text = python(tmp_path / "script.py", cwd=tmp_path / "work", env=env).stdout
    assert (tmp_path / "work" / "runs").read_text() == "once"
    assert f"on the CPU, build {k.__name__}\ntorch {torch.__version__}" in text
    assert len(re.findall(r"passed +\S+e-0\d +\S+e-0\d\n", text)) == len(k.diagnostics.probes.PROBES)
    assert "Every path passed.\nNo GPU was used" in text


def test_each_fault_costs_only_its_own_path(k, monkeypatch):
    monkeypatch.setattr(
        k.diagnostics.running, "probes", importlib.import_module("tests.diagnostics.faulty_probes")
    )
    before = children()
    result = k.selftest("cpu", timeout=2)
    expected = [
        ("FAILED", "no answer in 2 s"),
        ("skipped", "its path has failed"),
        ("FAILED", r"crashed \(Segmentation fault\): last words"),
        ("FAILED", "RuntimeError: an illegal memory access"),
        ("passed", ""),
        ("FAILED", r"largest error \S+ in torch.bfloat16, where \S+ is allowed"),
        ("not run", "out of memory"),
        ("not run", "in PyTorch's part: RuntimeError: an illegal memory access"),
    ]
    for outcome, (state, detail) in zip(result.outcomes, expected, strict=True):
        assert outcome.state == state
        assert re.fullmatch(detail, outcome.detail)
    assert not result.passed
    assert "FAILED: hangs, crashes, faults, wrong.\nNot fully tested: too large, no peer." in str(result)
    assert children() == before


@pytest.mark.parametrize("interpreter", ["false", "/no/such/python"])
def test_a_child_that_cannot_start_blames_no_kernel(k, monkeypatch, interpreter):
    monkeypatch.setattr(sys, "executable", interpreter)
    result = k.selftest("cpu")
    assert {each.state for each in result.outcomes} == {"not run"}
    assert re.search("did not start: .*(exit status 1|No such file)", str(result))
    assert not result.passed


def test_a_child_with_another_build_tests_nothing(k, monkeypatch):
    monkeypatch.setattr(k.diagnostics.result, "ops", SimpleNamespace(name="_since_rebuilt"))
    assert all("another build" in each.detail for each in k.selftest("cpu").outcomes)


def test_an_interrupt_leaves_no_child(k, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = children()
    monkeypatch.setattr(k.diagnostics.child.Connection, "poll", interrupt)
    with pytest.raises(KeyboardInterrupt):
        k.selftest("cpu")
    assert children() == before


def spoil_one(value):
    def spoil(result):
        result.view(-1)[-1] += value
        return result

    return spoil


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (spoil_one(torch.nan), "largest error nan"),
        (spoil_one(0.25), "largest error"),
        (lambda result: result + 0.012, "relative error"),
        (
            lambda result: result * 1.01 if result.dtype == torch.float16 else result,
            "error .* in torch.float16",
        ),
        (lambda result: result.float(), "where PyTorch gives"),
        (lambda result: result[:1], "where PyTorch gives"),
    ],
)
def test_a_slightly_wrong_result_fails(k, spoil, fault):
    probe = k.diagnostics.probes.PROBES[0]
    spoilt = probe._replace(ours=lambda *inputs: spoil(probe.ours(*inputs)))
    with pytest.raises(k.diagnostics.trial.Wrong, match=fault):
        k.diagnostics.trial.Trial(spoilt, CPU).run()


def test_every_probe_runs_our_ops_and_its_peer_none(k):
    for probe in k.diagnostics.probes.PROBES:
        inputs = probe.inputs(k.diagnostics.trial.Draw(CPU, probe.dtypes[0]))
        assert counted(lambda: probe.ours(*inputs))[1], probe.name  # noqa: B023
        assert not counted(lambda: probe.stock(*inputs))[1], probe.name  # noqa: B023


def test_the_full_sizes_agree_and_fit_a_small_card(k):
    for probe in k.diagnostics.probes.PROBES:
        inputs = probe.inputs(k.diagnostics.trial.Draw(torch.device("meta"), probe.dtypes[0]))
        with torch.no_grad():
            results = [probe.judged(call(*inputs)) for call in (probe.ours, probe.stock)]
        ours, stock = ([each] if torch.is_tensor(each) else each for each in results)
        assert [(each.shape, each.dtype) for each in ours] == [(each.shape, each.dtype) for each in stock]
        assert sum(each.nbytes for each in (*inputs, *ours)) < 2**28


def test_the_race_alternates_and_takes_medians(k, monkeypatch):
    order, clock = [], [0]

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time = clock[0]

        def elapsed_time(self, end):
            return end.time - self.time

    def contender(name, milliseconds):
        durations = itertools.chain([1000], itertools.repeat(milliseconds))

        def call(x):
            order.append(name)
            clock[0] += next(durations)

        return call

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", contextlib.nullcontext)
    monkeypatch.setattr(k.diagnostics.trial, "FLUSH_BYTES", 8)
    assert k.diagnostics.trial.race(contender("ours", 2), contender("stock", 3), [torch.ones(1)]) == (
        0.002,
        0.003,
    )
    assert order[:4] == ["ours", "stock", "stock", "ours"]


@pytest.mark.parametrize(
    ("name", "value"),
    [("device", each) for each in ("cuda:99", 99, -1, "meta", "gpu", 1.5)]
    + [("timeout", each) for each in (0, "60", None, float("inf"), float("nan"))],
)
def test_wrong_arguments(k, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        k.selftest(**{name: value})


def test_the_command_fails_with_a_broken_install(k, tmp_path):
    package = shutil.copytree(Path(k.__file__).parent, tmp_path / "ltx_kernels")
    with (package / "ops" / "quantized.py").open("a") as file:
        file.write("\nrounded = lambda scaled, dtype: (scaled / 2).to(dtype)\n")
    settings = (PROJECT_ROOT / "pyproject.toml").read_text()
    module, function = re.search(r'^ltx-kernels = "(.+):(.+)"', settings, re.MULTILINE).groups()
    launcher = f"import sys, {module}; sys.exit({module}.{function}())"
    result = python("-c", launcher, "selftest", "--device", "cpu", cwd=tmp_path, check=False)
    assert "FAILED: fp8, int8." in result.stdout
    assert result.returncode == 1


def test_the_command_explains_a_wrong_option(k, capsys):
    with pytest.raises(SystemExit, match="2"):
        importlib.import_module(f"{k.__name__}.__main__").main(["selftest", "--timeout", "0"])
    assert "timeout must be" in capsys.readouterr().err


@pytest.mark.gpu
def test_every_path_passes_on_this_gpu_and_a_model_takes_the_winners(k, monkeypatch):
    monkeypatch.setattr(k.dispatch.paths, "_chosen", {})
    result = k.selftest()
    print(result)
    assert result.passed, str(result)
    assert all(each.speed > 0 for each in result.outcomes if each.state != "skipped")
    assert {"attention", "product"} <= result.verdicts.keys()

    subject = Ltx()
    model = subject.build("cuda", torch.float16)
    assert "selftest() switched" in str(k.patch(model, strict=True, paths=result))
    gpu = result.origin.device
    assert {path: k.dispatch.paths.takes(path, gpu) for path in result.verdicts} == result.verdicts
    output, ops = counted(lambda: subject.run(model, "cuda"))
    assert ops
    assert output.isfinite().all()
