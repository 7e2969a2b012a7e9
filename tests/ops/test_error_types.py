"""The bindings' errors reach Python with the right type, whatever this torch makes of a C++ exception."""

import pytest
import torch

from tests.models.test_emulated_rows import ROWS
from tests.ops.test_decode_ops import qkv_arguments

TOO_LARGE = torch.ones(1, 8).expand(2**55, 8)
FAULTS = {
    torch.OutOfMemoryError: (TOO_LARGE, rf"^CUDA out of memory.* {2**59} bytes"),
    ValueError: (torch.ones(7), r"^x must have an even last dimension"),
}


def error_of_the_binding(k, kind):
    x, words = FAULTS[kind]
    with ROWS.running(k):
        with pytest.raises(kind, match=words) as raised:
            k.ops.activations.geglu_op(x, False)
        assert k.gelu(torch.zeros(4)).tolist() == [0.0] * 4
    return raised.value


@pytest.mark.parametrize("kind", FAULTS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_in_every_mode_and_the_next_op_works(k, mode, kind):
    with mode():
        assert type(error_of_the_binding(k, kind)) is kind


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("kind", [*FAULTS, RuntimeError])
@pytest.mark.parametrize("name", ["gelu", "decode_qkv"])  # the second writes to its inputs
def test_from_its_words_alone(k, name, kind):
    text = str(error_of_the_binding(k, kind)) if kind in FAULTS else "ltx-kernels: gelu: a launch failed"

    def fail(*_):
        raise RuntimeError(text)

    step = qkv_arguments(torch.float16, "cpu").values()
    with torch.library._scoped_library(k._ops.ops.name, "IMPL") as library:
        library.impl(name, fail, "CPU", allow_override=True)
        with pytest.raises(kind) as raised:
            k.gelu(torch.ones(8)) if name == "gelu" else k.ops.decode.decode_qkv(*step)
    assert (raised.type, str(raised.value)) == (kind, text)
