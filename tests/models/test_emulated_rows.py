"""The references accept more than the CUDA bindings do. So each family also meets the real row kernels."""

import pytest

from tests.emulator import ROW_SOURCES, Emulated
from tests.models.family_subjects import EVERY_FAMILY, WAN_I2V, Ltx2, counts_in_bf16, ops_of_a_match
from tests.models.subjects import Llama, Ltx

ROWS = Emulated(
    [
        *("rmsnorm", "add_rmsnorm", "layernorm", "adaln", "add_adaln", "gated_add"),
        *("gelu", "geglu", "silu", "swiglu", "rope", "rope_qk", "norm_rope_qk"),
    ],
    ROW_SOURCES,
)
SUBJECTS = {
    "ltx": Ltx(),
    "llama": Llama(),
    "qwen3": Llama("qwen3"),
    **{repr(each): each for each in (*EVERY_FAMILY, Ltx2("ltx2", rope_type="interleaved"))},
}


@pytest.mark.parametrize("name", SUBJECTS)
def test_matches_stock(k, name):
    with ROWS.running(k):
        assert set(ops_of_a_match(k, SUBJECTS[name])).intersection(ROWS.ops)


@pytest.mark.parametrize("extras", [{"batch": 1}, {"batch": 2}, {"per_token": True}], ids=str)
def test_wans_fp32_parameters_beside_bf16(k, extras):
    with ROWS.running(k):
        assert counts_in_bf16(k, WAN_I2V, **extras).kernels["layernorm"]
