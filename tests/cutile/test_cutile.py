"""The cuTile peers. On the CPU their source is acted out in PyTorch, which checks indexing and math."""

import struct
from types import SimpleNamespace

import pytest
import torch

from benchmarks import attention as attention_cases
from benchmarks import linear as linear_cases
from benchmarks.timing import graph_timer
from benchmarks.tune import __main__ as tune
from benchmarks.tune import steps
from benchmarks.tune.attention import Attention
from benchmarks.tune.linear import Linear
from tests.accuracy import assert_accurate, poison_next_outputs
from tests.cutile.stand_ins import TorchTiles, compile_for
from tests.ops.attention_oracle import written_out
from tests.ops.row_ops import EPS, EXACT, PLAIN

ct = pytest.importorskip("cuda.tile", reason="needs the cutile dependency group")

from benchmarks.cutile import attention, linear, rmsnorm  # noqa: E402


@pytest.fixture
def where(device, monkeypatch):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("cuTile needs sm_80")
    if device == "cpu":
        tiles = TorchTiles()
        for module in (attention, linear, rmsnorm):
            monkeypatch.setattr(module, "ct", tiles)
            monkeypatch.setattr(module, "launch", lambda kernel, grid, *given: tiles.run(grid, kernel, given))
    return device


def wide(tensors):
    return [None if each is None else each.double() for each in tensors]


def run_rmsnorm(device):
    x = torch.randn(2, 3, 3072, device=device, dtype=torch.bfloat16)
    return rmsnorm.rmsnorm(x, x[0, 0], EPS)


def run_peer(subject):
    return lambda device: subject.cutile(*subject.shape.inputs(device))


LAUNCHES = {
    "rmsnorm": run_rmsnorm,
    **{f"linear{form}": run_peer(Linear("linear", f"256,256,128{form}")) for form in ("", ",gelu", ",gated")},
    **{
        f"attention {shape}": run_peer(Attention("wgmma", f"2,4,2,256,256,{shape}"))
        for shape in ("64", "64,bias", "128,causal")
    },
}


@pytest.mark.parametrize("arch", [90, 100])
@pytest.mark.parametrize("name", LAUNCHES)
def test_it_compiles(monkeypatch, name, arch):
    cubins = []
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(ct, "launch", lambda _, grid, *call: cubins.append(compile_for(arch, *call)))
    LAUNCHES[name]("cpu")
    (cubin,) = cubins
    (flags,) = struct.unpack_from("<I", cubin, 48)
    assert (cubin[:4], flags >> 8 & 0xFF) == (b"\x7fELF", arch)


@pytest.mark.parametrize(("rows", "width"), [(1, 4096), (5, 3072), (70, 128), (3, 8200)])
def test_rmsnorm(where, rows, width):
    x, weight = (torch.randn(shape, device=where).bfloat16() for shape in ((2, rows, width), (width,)))
    plain = PLAIN.rms(x) * weight
    poison_next_outputs([plain])
    assert_accurate(rmsnorm.rmsnorm(x, weight, EPS), plain, EXACT.rms(x.double()) * weight.double(), width)


@pytest.mark.parametrize("text", ["2600,520,72", "113,256,512,gelu", "300,264,200,gated"])
def test_linear(where, text):
    shape = linear_cases.Shape.parse(text)
    inputs = shape.inputs(where)
    plain = shape.unfused(*inputs)
    poison_next_outputs([plain])
    ours = linear.linear(*inputs, gelu=shape.form == "gelu")
    assert_accurate(ours, plain, shape.unfused(*wide(inputs)), shape.k)


@pytest.mark.parametrize(
    "text",
    ["2,4,2,113,203,64", "2,2,2,200,300,80,bias", "1,4,1,384,384,128,causal", "1,2,2,130,333,64,causal"],
)
def test_attention(where, text):
    shape = attention_cases.Shape.parse(text)
    inputs, causal = shape.inputs(where), shape.form == "causal"
    plain, exact = (written_out(*each[:3], causal, mask=each[3])[0] for each in (inputs, wide(inputs)))
    poison_next_outputs([plain])
    assert_accurate(attention.attention(*inputs, causal=causal), plain, exact, shape.keys)


@pytest.mark.parametrize(
    "subject", [Linear("linear", "256,256,128,gelu"), Attention("wgmma", "1,4,2,256,256,128,causal")]
)
def test_the_tuning_tool_checks_and_times_it(where, subject, monkeypatch, capsys):
    monkeypatch.setattr(subject, "inputs", lambda: subject.shape.inputs(where))
    monkeypatch.setattr(steps, "input_sets", lambda make, *_: [make()])
    monkeypatch.setattr(steps, "graph_timer", lambda call, sets, _: graph_timer(call, sets, where))
    in_process = SimpleNamespace(call=lambda seconds, step, *arguments: step(*arguments))
    tune.compare(in_process, subject, [], SimpleNamespace(timeout=10, rounds=2, ncu=True))
    timed = {line.split("x  ")[-1] for line in capsys.readouterr().out.splitlines()}
    assert timed == {"cutile", subject.peer_name}
