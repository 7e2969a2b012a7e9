"""Wrong arguments get an error that starts with their name, and do no harm."""

import pytest
import torch

CASES = [
    ("x", TypeError, lambda k, t: k.rmsnorm(t(2, 8).long())),
    ("x", TypeError, lambda k, t: k.rmsnorm(t(2, 8).double())),
    ("x", TypeError, lambda k, t: k.gelu([1.0])),
    ("x", ValueError, lambda k, t: k.layernorm(t())),
    ("weight", ValueError, lambda k, t: k.rmsnorm(t(2, 8), t(7))),
    ("weight", ValueError, lambda k, t: k.rmsnorm(t(2, 8), t(8).to("meta"))),
    ("weight", TypeError, lambda k, t: k.rmsnorm(t(2, 8), 1e-6)),
    ("eps", ValueError, lambda k, t: k.rmsnorm(t(2, 8), eps=-1.0)),
    ("eps", TypeError, lambda k, t: k.rmsnorm(t(2, 8), eps=None)),
    ("residual", ValueError, lambda k, t: k.add_rmsnorm(t(2, 8), t(3, 8))),
    ("residual", TypeError, lambda k, t: k.add_rmsnorm(t(2, 8), t(2, 8).half())),
    ("bias", ValueError, lambda k, t: k.layernorm(t(2, 8), t(8), t(2, 8))),
    ("scale", ValueError, lambda k, t: k.adaln(t(2, 7, 8), t(2, 8), t(2, 1, 8))),
    ("shift", TypeError, lambda k, t: k.adaln(t(2, 7, 8), t(2, 1, 8), None)),
    ("norm", ValueError, lambda k, t: k.adaln(t(2, 8), t(8), t(8), norm="group")),
    ("approximate", ValueError, lambda k, t: k.gelu(t(8), "fast")),
    ("x", ValueError, lambda k, t: k.geglu(t(2, 7))),
    ("gate", TypeError, lambda k, t: k.swiglu(t(8).int(), t(8))),
    ("up", ValueError, lambda k, t: k.swiglu(t(2, 8), t(8))),
    ("up", TypeError, lambda k, t: k.swiglu(t(8), t(8).bfloat16())),
    ("x", ValueError, lambda k, t: k.rope(t(2, 3, 8), t(1, 3, 1, 8), t(1, 3, 1, 8))),
    ("x", ValueError, lambda k, t: k.rope(t(1, 3, 2, 7), t(1, 3, 1, 7), t(1, 3, 1, 7))),
    ("cos", ValueError, lambda k, t: k.rope(t(1, 3, 3, 8), t(3, 8), t(3, 8))),
    ("cos", ValueError, lambda k, t: k.rope(t(1, 3, 2, 8), t(1, 3, 1, 4), t(1, 3, 1, 4), interleaved=True)),
    ("sin", ValueError, lambda k, t: k.rope(t(1, 3, 2, 8), t(1, 3, 1, 8), t(1, 4, 1, 8))),
    ("grid", ValueError, lambda k, t: k.rope_3d(t(1, 6, 2, 12), (1, 2, 4))),
    ("grid", ValueError, lambda k, t: k.rope_3d(t(1, 6, 2, 12), (2, 3))),
    ("grid", ValueError, lambda k, t: k.rope_3d(t(1, 6, 2, 12), (1, -2, -3))),
    ("axis_dims", ValueError, lambda k, t: k.rope_3d(t(1, 6, 2, 12), (1, 2, 3), axis_dims=(4, 4, 2))),
    ("axis_dims", ValueError, lambda k, t: k.rope_3d(t(1, 6, 2, 12), (1, 2, 3), axis_dims=(5, 5, 2))),
    ("theta", ValueError, lambda k, t: k.rope_3d(t(1, 6, 2, 12), (1, 2, 3), theta=0)),
]


@pytest.mark.parametrize(("name", "error", "call"), CASES, ids=[case[0] for case in CASES])
def test_error_names_the_argument(k, device, name, error, call):
    with pytest.raises(error, match=rf"^{name} "):
        call(k, lambda *shape: torch.randn(shape, device=device))
    assert k.rmsnorm(torch.ones(4, device=device), eps=0).tolist() == [1.0] * 4


@pytest.mark.gpu
def test_a_cpu_weight_beside_a_cuda_input(k):
    with pytest.raises(ValueError, match=r"^weight is on cpu"):
        k.rmsnorm(torch.ones(2, 8, device="cuda"), torch.ones(8))


@pytest.mark.gpu
def test_the_registered_op_guards_its_own_memory(k):
    x = torch.ones(2, 8, device="cuda")
    for weight in (torch.ones(7, device="cuda"), torch.ones(8), torch.ones(8, device="cuda").long()):
        with pytest.raises(ValueError, match=r"^weight "):
            k.ops.norms.rmsnorm_op(x, weight, 1e-6)


@pytest.mark.gpu
def test_running_out_of_memory_says_so(k):
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory"):
        k.gelu(torch.ones(1, device="cuda").expand(2**40))
    assert k.gelu(torch.zeros(4, device="cuda")).tolist() == [0.0] * 4
