"""How a long benchmark run is split over processes, survives their faults, and is taken up again."""

import functools
import json
import multiprocessing.util
import os
from pathlib import Path

import pytest
import torch

from benchmarks import output, runner, side_by_side
from benchmarks.case import Case, Result
from tests.test_benchmarks import run

RESULT = Result({"ours": 1.0, "eager": 2.0}, ("eager",), 0.01, peak_bytes={"ours": 1, "eager": 2})
MACHINE = {"card": "H100", "build": "first"}


@pytest.mark.parametrize(("jobs", "gigabytes"), [(16, 84), (16, 149), (3, 84), (1, 84), (16, 23)])
def test_every_case_is_in_one_wave_and_every_wave_fits(jobs, gigabytes):
    cases = {case.name: case for case in runner.all_cases()}
    waves = side_by_side.plan_waves(list(cases.values()), jobs, gigabytes)
    assert sorted(name for wave in waves for share in wave for name in share) == sorted(cases)
    for wave in waves:
        assert 0 < len(wave) <= jobs
        assert len(wave) == 1 or sum(cases[share[0]].gigabytes for share in wave) <= gigabytes


def test_small_models_fill_the_room_beside_large_ones():
    cases = [Case(str(size), None, size) for size in (10, 60, 30, 20, 50)]
    assert side_by_side.plan_waves(cases, 4, 80) == [[["60"], ["20"]], [["50"], ["30"]], [["10"]]]


def _prepare(name, setting):
    attempts = Path(os.environ["ATTEMPTS"], name)
    is_first = not attempts.exists()
    with attempts.open("a") as file:
        file.write(".")
    if name == "too large" or (name == "crowded" and is_first):
        raise torch.OutOfMemoryError("CUDA out of memory")
    if name == "crashes early":
        os._exit(1)
    assert name != "wrong", "wrong result"
    return functools.partial(os._exit, 1) if name == "crashes late" else lambda: RESULT


def faulty_cases():
    names = ("crashes early", "crashes late", "crowded", "too large", "wrong", "sound")
    return [Case(name, functools.partial(_prepare, name), gigabytes=1) for name in names]


def test_a_fault_costs_one_result_and_only_a_lack_of_memory_gets_a_second_try(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTEMPTS", str(tmp_path))
    reported = list(side_by_side.run(faulty_cases(), "cpu", 6, faulty_cases))
    outcomes = dict(reported)
    assert len(reported) == len(outcomes) == 6
    assert outcomes["sound"] == outcomes["crowded"] == RESULT
    assert outcomes["crashes early"] == outcomes["crashes late"] == "its process crashed"
    assert "out of memory" in outcomes["too large"]
    assert "wrong result" in outcomes["wrong"]
    assert {each.name for each in tmp_path.iterdir() if each.read_text() != "."} == {"crowded", "too large"}
    assert not multiprocessing.active_children()


def _prepare_to_exit(name, setting):
    multiprocessing.util.Finalize(None, Path(os.environ["EXITS"], name).touch, exitpriority=0)
    return lambda: RESULT


def op_cases():
    return [Case(name, functools.partial(_prepare_to_exit, name)) for name in "abcde"]


def test_ops_are_timed_in_their_own_order_and_workers_clean_up(tmp_path, monkeypatch):
    monkeypatch.setenv("EXITS", str(tmp_path))
    assert list(side_by_side.run(op_cases(), "cpu", 2, op_cases)) == [(name, RESULT) for name in "abcde"]
    assert {each.name for each in tmp_path.iterdir()} == set("abcde")


def test_a_resumed_run_keeps_its_results_and_adds_the_rest(tmp_path):
    path = tmp_path / "results.json"
    assert run("benchmarks", "small 256,4096,4096", "--resume", "--output", str(path)).returncode == 0
    (kept,) = json.loads(path.read_text())["results"].items()
    result = run(
        "benchmarks",
        "small 256,4096,4096",
        "small 512,4096,4096",
        "--resume",
        "--jobs",
        "2",
        "--output",
        str(path),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "2 of 2 results" in result.stdout
    assert "small 256,4096,4096" not in result.stdout
    assert next(iter(json.loads(path.read_text())["results"].items())) == kept


def test_results_come_back_as_they_were_saved(tmp_path):
    output.save(tmp_path / "results.json", MACHINE, {"case": RESULT})
    assert output.load(tmp_path / "results.json", MACHINE) == {"case": RESULT}


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"environment": {}, "results": {"case": {}}}'])
def test_another_file_is_not_taken_for_results(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=r"other\.json holds no benchmark results"):
        output.load(tmp_path / "other.json", MACHINE)


def test_results_of_another_build_are_neither_mixed_in_nor_lost(tmp_path):
    path = tmp_path / "results.json"
    output.save(path, output.environment("cpu") | {"build": "older"}, {"case": RESULT})
    before = path.read_text()
    result = run("benchmarks", "small 256,4096,4096", "--resume", "--output", str(path))
    assert result.returncode == 2
    assert f"--resume: {path} was measured with build older" in result.stderr
    assert path.read_text() == before
