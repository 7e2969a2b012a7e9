"""CUDA graphs that are built with no stream capture."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.fused.test_precision import LTX, fp8_copy
from tests.runtime.generating import STEPS, Twins


@pytest.fixture
def recording(k):
    return k.runtime.graphs


def test_a_buffer_is_lent_again_only_when_its_last_view_is_gone(k, device):
    arena = k.runtime.arena.Arena()

    def lend():
        return arena.lend([4, 6], [6, 1], torch.bfloat16, torch.device(device))

    first = lend()
    address, view = first.data_ptr(), first[1:].view(torch.uint8)
    del first
    second = lend()
    assert second.data_ptr() != address
    del view
    assert (lend().data_ptr(), len(arena.buffers)) == (address, 2)


def blocks_of_several_sizes(memory, device, kept=None):
    """Fills each tensor, and checks that it is intact when it goes. Returns the most bytes held at once."""
    live, peak = {}, 0
    for step, (name, size) in enumerate(3 * [*zip("xqkv", [4] * 4, strict=True), ("h", 12), ("e", 0)]):
        for gone in {"h": "qkv", "e": "h"}.get(name, name):
            if gone in live:
                assert (live[gone][0] == live[gone][1]).all()
                if gone != kept:
                    del live[gone]
        live[name] = memory.lend([size, 256], [256, 1], torch.int16, torch.device(device)).fill_(step), step
        peak = max(peak, sum(each.nbytes for each, _ in live.values()))
    return peak


@pytest.mark.parametrize("kept", [None, "k"])
def test_a_rehearsed_arena_is_as_small_as_the_peak_and_bears_a_tensor_that_lives_longer(k, device, kept):
    rehearsal = k.runtime.arena.Rehearsal()
    peak = blocks_of_several_sizes(rehearsal, device)
    arena = k.runtime.arena.Arena(rehearsal.layout())
    blocks_of_several_sizes(arena, device, kept)
    assert arena.buffers[0].nbytes == peak
    assert (len(arena.buffers) == 1) == (kept is None)


@pytest.mark.gpu
@pytest.mark.parametrize("rehearses", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_replay_reads_new_inputs_and_reuses_memory(k, recording, mode, rehearses):
    def chain():
        y = x
        for _ in range(20):
            y = k.rmsnorm(k.linear(y.reshape(2, -1, 512), weight, activation="gelu"))
        return y

    with mode():
        x, weight = (
            torch.randn(2, 4096, 512, device="cuda").half(),
            torch.randn(512, 512, device="cuda").half(),
        )
        expected, before = chain(), torch.cuda.memory_allocated()
        result, graph = recording.record(chain, x.device, rehearses)
        assert torch.equal(result, expected)
        assert torch.cuda.memory_allocated() - before <= 3 * x.nbytes
        x.normal_()
        assert torch.equal(graph.replay(), chain())
        del result, graph
        assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
@pytest.mark.parametrize(
    "launch",
    [
        lambda k, x: k.gelu(x) + 1,
        lambda k, x: k.gelu(x.T.reshape(-1)),
        lambda k, x: k.linear(x.T, x),  # the binding copies it
    ],
    ids=["add", "reshape", "copy"],
)
@pytest.mark.parametrize("rehearses", [False, True])
def test_a_kernel_of_pytorchs_leaves_no_graph(k, recording, launch, rehearses):
    x = torch.randn(64, 64, device="cuda").half()
    result, graph = recording.record(lambda: launch(k, x), x.device, rehearses)
    assert graph is None
    assert torch.equal(result, launch(k, x))


@pytest.mark.gpu
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_an_error_while_an_op_allocates(k, recording, monkeypatch, error):
    def fail(*_):
        raise error

    twins = Twins(k, "cuda")
    with monkeypatch.context() as scope:
        scope.setattr(recording.Arena, "lend", fail)
        if error is KeyboardInterrupt:
            with pytest.raises(error):
                twins.check()
        else:
            twins.check()
            assert (twins.latest.fused_steps, twins.latest.replayed_steps) == (STEPS, 0)
    twins.check()
    twins.assert_fast()


@pytest.fixture
def busy_neighbour(k, recording, monkeypatch):
    """In the middle of every recording, another thread uses the GPU."""

    def work():
        torch.cuda.synchronize()
        noise = k.gelu(torch.randn(64, device="cuda"))
        torch.cuda.empty_cache()
        return threading.get_ident(), noise.sum().item()

    def interleaved(*arguments):
        if len(done) < 20:
            done.append(pool.submit(work).result())
        return lend(*arguments)

    done, lend = [], recording.Arena.lend
    monkeypatch.setattr(recording.Arena, "lend", interleaved)
    with ThreadPoolExecutor(1) as pool:
        yield
    assert done and done[0][0] != threading.get_ident()


@pytest.mark.gpu
def test_another_thread_may_do_anything_while_generate_records(k, busy_neighbour):
    twins = Twins(k, "cuda")
    twins.check()
    twins.assert_fast()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@torch.no_grad()
def test_or_while_a_denoiser_does(k, where, busy_neighbour):
    model = fp8_copy(k, LTX.build(where, torch.bfloat16))
    first, *others = (LTX.run(model, where, 11) for _ in range(4))
    assert all(torch.equal(first, each) for each in others)
