"""The benchmark and tuning tools, as far as they go with no GPU."""

import json
import os
import re
import subprocess
import sys
import time

import pytest
import torch

from benchmarks import chart, fp8, runner
from benchmarks.case import Result
from benchmarks.linear import Shape
from benchmarks.timing import alternate
from benchmarks.tune import configs
from benchmarks.tune.attention import Attention
from benchmarks.tune.linear import Fp8Linear, Linear
from benchmarks.tune.profile import STALL, UNITS, summarize
from benchmarks.tune.worker import StepError, Worker
from tools import PROJECT_ROOT


def run(*arguments):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", *arguments]
    return subprocess.run(
        command, cwd=PROJECT_ROOT, env=environment, capture_output=True, text=True, check=False
    )


def test_a_filtered_run_saves_its_results_and_claims_nothing_without_a_gpu(tmp_path):
    filters = ["swiglu 1x4096", "attention 1,32,8,1,512", "linear 1000", "2B step 49", "prefill 1000"]
    filters += ["fp8 gemm 5376,2048,2048,gated", "fp8 step", "fp8 30 steps", "8B batch 8"]
    result = run("benchmarks", *filters, "--output", str(tmp_path / "results.json"))
    assert result.returncode == 0, result.stdout + result.stderr
    assert "These times say nothing about the kernels" in result.stdout
    saved = json.loads((tmp_path / "results.json").read_text())["results"]
    assert len(saved) == len(filters)
    assert set(saved["model LTX-2B step 49 frames"]["seconds"]) == {"ours", "compiled", "eager"}
    assert re.search(r"batch 8 .* of copy .* tokens/s, compiled .* first call", result.stdout)


def test_every_family_is_timed_beside_its_peer(tmp_path):
    result = run("benchmarks", "family", "--output", str(tmp_path / "results.json"))
    assert result.returncode == 0, result.stdout + result.stderr
    saved = json.loads((tmp_path / "results.json").read_text())["results"]
    assert [entry["peers"] for entry in saved.values()] == [["compiled"]] * 2 + [["eager"]] * 5


def test_every_precision_is_timed_beside_the_compiled_model(tmp_path):
    filters = ("precision LTX-13B", "precision Wan", "precision Qwen", "precision FLUX.2", "precision Llama")
    result = run("benchmarks", *filters, "int8 ", "--output", str(tmp_path / "results.json"))
    assert result.returncode == 0, result.stdout + result.stderr
    assert (
        len(re.findall(r"^precision .* compiled .* fp8 [\d.]+x .* int8 [\d.]+x", result.stdout, re.MULTILINE))
        == 6
    )


def test_the_pipelines_parts_run(tmp_path):
    result = run("benchmarks", "pipeline", "conv", "--output", str(tmp_path / "results.json"))
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"VAE 0.9.5 .* compiled .* eager\n.*30 steps .* eager", result.stdout)
    assert re.search(r"LTX-2 VAE .* compiled .* eager\n.* bf16 .* eager.*\n.* fp32 .* eager", result.stdout)


def test_the_error_of_8_bits_is_measured_beside_bf16s():
    result = run("benchmarks.accuracy", "ltx-tiny")
    stock, fp8, int8, _ = (float(each) for each in re.findall(r"error ([\d.]+)%", result.stdout))
    assert 0 < stock < fp8 < 3
    assert 0 < int8 < fp8


def test_a_filter_that_matches_nothing():
    assert "filter 'softmax' matches no case" in run("benchmarks", "softmax").stderr


def test_contenders_alternate_and_the_first_round_is_dropped():
    order = []

    def timer(name, values):
        return lambda: order.append(name) or values.pop(0)

    medians, _ = alternate({"ours": timer("ours", [99, 1, 3]), "peer": timer("peer", [99, 4, 6])}, rounds=2)
    assert medians == {"ours": 2, "peer": 5}
    assert order == ["peer", "ours", "ours", "peer", "peer", "ours"]


def test_the_fastest_peer_counts():
    result = Result({"ours": 2.0, "inductor": 4.0, "liger": 3.0}, ("inductor", "liger"), 0.0)
    assert (result.peer, result.speedup(result.peer)) == ("liger", 1.5)


def test_the_chart_shows_the_measured_times(tmp_path):
    seconds = {"ours": 0.04, "compiled": 0.05, "eager": 0.08}
    chart.draw(tmp_path / "chart.svg", "a card", {"model step": Result(seconds, ("compiled",), 0.0)})
    assert all(f"{1000 * each:.1f} ms" in (tmp_path / "chart.svg").read_text() for each in seconds.values())
    assert set(chart.CASES) <= {case.name for case in runner.all_cases()}


def test_grids_expand_to_configs():
    assert configs.expand(["kA=1,2 kB=3", "kA=1 kB=3"]) == ["", "kA=1 kB=3", "kA=2 kB=3"]
    with pytest.raises(ValueError, match=r"^--try takes"):
        configs.expand(["kA=x"])


@pytest.mark.slow
def test_a_config_builds_and_a_misspelt_one_is_reported():
    result = run("benchmarks.tune", "decode", "1,32,8,1,512,128", "--try", "kStagez=2")
    assert "built defaults" in result.stdout
    assert "FAILED kStagez=2" in result.stdout


def test_a_step_that_hangs_or_crashes_costs_only_itself():
    worker = Worker()
    with pytest.raises(StepError, match=r"hung for 0\.2 s"):
        worker.call(0.2, time.sleep, 60)
    with pytest.raises(StepError, match="crashed"):
        worker.call(10, os._exit, 1)
    assert worker.call(10, abs, -3) == 3
    worker.close()


def test_a_wrong_row_that_the_oracle_does_not_sample_is_caught():
    subject = Attention("wgmma", "1,2,1,200,200,64,causal")
    inputs = subject.shape.inputs("cpu")
    result = subject.peer(*inputs).clone()
    assert subject.fault(result, *inputs) is None
    result[0, 1, 0, 0] = torch.nan
    assert "over the whole result" in subject.fault(result, *inputs)


@pytest.mark.parametrize(("kind", "draw"), [(Linear, Shape.inputs), (Fp8Linear, fp8.inputs)])
@pytest.mark.parametrize("form", ["", ",gelu", ",gated"])
def test_a_gemm_that_is_slightly_off_is_caught(kind, draw, form):
    subject = kind("linear", f"160,64,128{form}")
    inputs = draw(subject.shape, "cpu")
    result = subject.peer(*inputs)
    assert subject.fault(result, *inputs) is None
    assert subject.fault(result * 1.02, *inputs)


def test_the_profile_names_the_busiest_unit():
    values = {
        UNITS["tensor cores"]: 41,
        UNITS["DRAM"]: 88,
        f"{STALL}long_scoreboard_per_issue_active.ratio": 6,
    }
    report = '"ID","Metric Name","Metric Value"\n' + "".join(f'"0","{m}","{v}"\n' for m, v in values.items())
    assert (
        summarize(report) == "bound by DRAM: tensor cores 41%, DRAM 88%; warps wait most for long_scoreboard"
    )
