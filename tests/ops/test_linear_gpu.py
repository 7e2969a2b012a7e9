"""What only a GPU can get wrong in the products. Run as a module, this is the sanitizers' workload."""

import pytest
import torch

from tests.accuracy import assert_accurate
from tests.gpu_checks import assert_repeats, assert_replays, assert_sanitizer_clean
from tests.ops.linear_forms import BY_NAME, COOPERATIVE_M
from tools.local import load_kernels

pytestmark = pytest.mark.gpu

ARCHS = [0, 80, 75, 70]
NAMES = ["gate-sample", "gate-token-table", "qkv", "swiglu"]
each_arch = pytest.mark.parametrize("arch", ARCHS)
each_name = pytest.mark.parametrize("name", NAMES)


@each_arch
@each_name
@pytest.mark.parametrize("tokens", [5, 200])
def test_graph_replay_and_repeats(k, arch, name, tokens):
    form = BY_NAME[name]
    inputs, new_inputs = (form.inputs((2, tokens, 328, 392), torch.float16, "cuda") for _ in range(2))
    with k.dispatch.arch.force(arch):
        assert_replays(lambda *t: form.call(k, *t), inputs, new_inputs)
        assert_repeats(lambda *t: form.call(k, *t), inputs)


@each_name
@pytest.mark.parametrize("tokens", [500, 1500, 2688, 2816, 3072, 4321])
@pytest.mark.parametrize("depth", [8, 456])
def test_each_block_takes_many_tiles_of_each_size(k, name, tokens, depth):
    form = BY_NAME[name]
    inputs = form.inputs((2, tokens, 2048, depth), torch.bfloat16, "cuda")
    form.check(k, inputs)
    if tokens == 1500:
        assert_repeats(lambda *t: form.call(k, *t), inputs)


@each_name
@pytest.mark.parametrize("tokens", COOPERATIVE_M)
def test_tiles_abreast(k, name, tokens):
    form = BY_NAME[name]
    inputs = form.inputs((2, tokens, 2184, 8200), torch.bfloat16, "cuda")
    form.check(k, inputs)
    if tokens == COOPERATIVE_M[0] and name == "gate-token-table":
        assert_repeats(lambda *t: form.call(k, *t)[:, ::16].clone(), inputs)


@each_arch
def test_offsets_past_2_to_the_31(k, arch, require_memory):
    require_memory(12)
    x = torch.empty(2**24 + 16, 128, device="cuda", dtype=torch.float16).normal_()
    weight = torch.randn(128, 128, device="cuda", dtype=torch.float16)
    with k.dispatch.arch.force(arch):
        ours = k.linear(x, weight, residual=x)[-16:].clone()
    tail = x[-16:]
    assert_accurate(ours, tail + tail @ weight.T, tail.double() + tail.double() @ weight.double().T, 128)


def test_a_gpu_that_is_not_current(k):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    BY_NAME["bias"].check(k, BY_NAME["bias"].inputs((2, 150, 328, 392), torch.float16, "cuda:1"))


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer(tool):
    assert_sanitizer_clean(tool, "tests.ops.test_linear_gpu")


if __name__ == "__main__":
    kernels = load_kernels()
    for forced in ARCHS:
        with kernels.dispatch.arch.force(forced):
            for each, features in zip(NAMES, (136, 136, 131, 72), strict=True):
                for tokens in (5, 70):
                    form = BY_NAME[each]
                    form.call(kernels, *form.inputs((2, tokens, features, 392), torch.float16, "cuda"))
    form = BY_NAME["gate-sample"]  # two abreast
    form.call(kernels, *form.inputs((2, 900, 2184, 4104), torch.float16, "cuda"))
    torch.cuda.synchronize()
    print("workload done")
