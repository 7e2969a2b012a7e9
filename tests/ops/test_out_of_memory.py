"""A failed allocation in the real bindings, which the emulator makes on the CPU."""

import pytest
import torch

from tests.models.test_emulated_rows import ROWS
from tests.ops.test_decode_ops import qkv_arguments


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_has_pytorchs_type_and_the_next_op_works(k, mode):
    too_large = torch.ones(1, 8, requires_grad=True).expand(2**55, 8)
    with ROWS.running(k), mode():
        with pytest.raises(torch.OutOfMemoryError, match=rf"^CUDA out of memory.* {2**60} bytes"):
            k.gelu(too_large)
        assert k.gelu(torch.zeros(4)).tolist() == [0.0] * 4


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize(
    ("text", "kind"), [("CUDA out of memory.", torch.OutOfMemoryError), ("a launch failed", RuntimeError)]
)
@pytest.mark.parametrize("name", ["gelu", "norm_qkv_append"])
def test_other_errors_keep_their_type_in_ops_that_write_to_their_inputs_too(k, name, text, kind):
    def fail(*_):
        raise RuntimeError(text)

    calls = {
        "gelu": lambda: k.gelu(torch.ones(8)),
        "norm_qkv_append": lambda: k.ops.decode.norm_qkv_append(
            *qkv_arguments(torch.float16, "cpu").values()
        ),
    }
    with torch.library._scoped_library(k._ops.ops.name, "IMPL") as library:
        library.impl(name, fail, "CPU", allow_override=True)
        with pytest.raises(RuntimeError, match=text) as raised:
            calls[name]()
    assert raised.type is kind
