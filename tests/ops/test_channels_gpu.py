"""What only a GPU can get wrong between convolutions. Run as a module, this is the sanitizers' workload."""

import pytest
import torch

from tests.accuracy import as_tuple
from tests.gpu_checks import (
    assert_repeats,
    assert_replays,
    assert_same,
    assert_sanitizer_clean,
)
from tests.ops.channel_ops import FORMULAS, arguments, call, check
from tools.local import load_kernels

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", FORMULAS)
def test_graph_replay_and_repeats(k, name):
    given, new = (arguments(name, torch.float16, "cuda") for _ in range(2))
    keys = [key for key, each in given.items() if torch.is_tensor(each)]

    def run(*tensors):
        return call(k, name, given | dict(zip(keys, tensors, strict=True)))

    assert_replays(run, [given[key] for key in keys], [new[key] for key in keys])
    assert_repeats(run, [given[key] for key in keys])


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("norm_pad_frames", (1, 4, 64, 64, 128)),
        ("prepend_frames", (1, 8, 64, 64, 96)),
        ("depth_to_space", (1, 4, 32, 16, 1024)),
        ("group_norm", (1, 128, 128, 128)),
    ],
)
def test_offsets_past_2_to_the_31(k, name, shape, require_memory):
    require_memory(24)
    given = arguments(name, torch.bfloat16, "cuda", shape)
    samples = 2**31 // given["x"].numel() * 8 // 7 + 2
    batched = {key: each for key, each in given.items() if torch.is_tensor(each) and each.dim() > 1}
    many = {key: each.expand(samples, *each.shape[1:]).contiguous() for key, each in batched.items()}
    assert_same([each[-1:] for each in as_tuple(call(k, name, given | many))], call(k, name, given))


@pytest.mark.parametrize("name", FORMULAS)
def test_a_gpu_that_is_not_current(k, name):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check(k, name, arguments(name, torch.float16, "cuda:1"))


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer(tool):
    assert_sanitizer_clean(tool, "tests.ops.test_channels_gpu")


if __name__ == "__main__":
    kernels = load_kernels()
    for op_name in FORMULAS:
        call(kernels, op_name, arguments(op_name, torch.float16, "cuda"))
    call(kernels, "group_norm", arguments("group_norm", torch.float16, "cuda", (2, 8, 7, 41)))
    torch.cuda.synchronize()
    print("workload done")
