"""What only a GPU can get wrong in the decoding ops. Run as a module, this is the sanitizers' workload."""

import pytest
import torch

from tests.gpu_checks import assert_repeats, assert_replays, assert_sanitizer_clean
from tests.ops.test_decode_ops import (
    CAPACITY,
    OPS,
    STORED,
    check_glu,
    check_qkv,
    glu_arguments,
    qkv_arguments,
)
from tools.local import load_kernels

pytestmark = pytest.mark.gpu


def cases(batch):
    for stored in STORED:
        options = {"stored": stored, "rank": 24}
        yield "decode_glu", glu_arguments(torch.float16, "cuda", (batch,), 136, 592, **options)
        yield (
            "decode_qkv",
            qkv_arguments(torch.float16, "cuda", batch, depth=592, normed="wide", turning=8, **options),
        )
    if batch > 16:
        return
    yield "decode_glu", glu_arguments(torch.float16, "cuda", (batch,), 136, 584)
    for size, normed in ((80, False), (128, True)):
        yield "decode_qkv", qkv_arguments(torch.float16, "cuda", batch, 4, 2, size, 584, normed=normed)


def tensors_of(arguments):
    return {name: each for name, each in arguments.items() if torch.is_tensor(each)}


def on_tensors(k, name, arguments):
    """The op as a function of its tensors alone, which returns all that it writes."""

    def call(*tensors):
        given = {**arguments, **dict(zip(tensors_of(arguments), tensors, strict=True))}
        result = getattr(k.ops.decode, name)(*given.values())
        return (result, *(given[cache].clone() for cache in ("keys", "values") if cache in given))

    return call


@pytest.mark.parametrize("batch", [1, 9, 40])
def test_graph_replay_and_repeats(k, batch):
    for (name, arguments), (_, new_arguments) in zip(cases(batch), cases(batch), strict=True):
        if "kv_lengths" in new_arguments:
            new_arguments["kv_lengths"] = CAPACITY + 1 - arguments["kv_lengths"]
        call, inputs = on_tensors(k, name, arguments), list(tensors_of(arguments).values())
        assert_replays(call, inputs, list(tensors_of(new_arguments).values()))
        assert_repeats(call, inputs)


@pytest.mark.parametrize(("name", "weight"), [("decode_glu", "up_weight"), ("decode_qkv", "k_weight")])
def test_what_only_the_kernels_refuse(k, name, weight):
    op, a = getattr(k.ops.decode, name), OPS[name](torch.float16, "cuda")
    with pytest.raises(ValueError, match=f"^{weight} "):
        op(*{**a, weight: a[weight].cpu()}.values())
    with pytest.raises(ValueError, match=r"^x "):
        op(*OPS[name](torch.float32, "cuda").values())


def test_a_gpu_that_is_not_current(k):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    check_glu(k, glu_arguments(torch.float16, "cuda:1"))
    check_qkv(k, qkv_arguments(torch.float16, "cuda:1"))


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer(tool):
    assert_sanitizer_clean(tool, "tests.ops.test_decode_ops_gpu")


if __name__ == "__main__":
    kernels = load_kernels()
    for rows in (1, 9, 40):
        for op_name, op_arguments in cases(rows):
            if rows > 1 and "kv_lengths" in op_arguments:
                op_arguments["kv_lengths"][0], op_arguments["kv_lengths"][-1] = 0, CAPACITY + 1
            getattr(kernels.ops.decode, op_name)(*op_arguments.values())
    torch.cuda.synchronize()
    print("workload done")
