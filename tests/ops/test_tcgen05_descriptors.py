"""The bit fields and the tensor memory of the sm_100 kernels, against values worked out from the PTX ISA."""

import subprocess

import pytest

from tools import PROJECT_ROOT
from tools.build.toolchain import find_host_compiler

# "Shared memory descriptor": bits 0-13 are the address / 16, 16-29 the leading offset / 16 and 32-45 the
# stride / 16; 46-48 are 0b001; 61-63 are 2 for the 128-byte swizzle. Eight rows are 1,024 bytes: 0x40.
MATRICES = {
    "SmemDescriptor::at(0x400).bits()": 0x4000_4040_0001_0040,
    "SmemDescriptor::at(0x38400).bits()": 0x4000_4040_0001_3840,
    "SmemDescriptor::at(0x1000400).bits()": 0x4000_4040_0001_0040,  # in a cluster's second block
    "(SmemDescriptor::at(0x8400) + 96).bits()": 0x4000_4040_0001_0846,
    "(SmemDescriptor::at(0x20400, 16384) + 2048).bits()": 0x4000_4040_0400_20C0,
}
# "Instruction descriptor", .kind::f16, by field from the top: zeros, M / 16, zero, N / 8, transpose B and A,
# negate B and A, types of B and A (bf16 is 1), zero, type of D (fp32 is 1), saturation and sparsity.
SHAPES = {
    "InstrDescriptor{256, 256, true}.bits()": 0b000_10000_0_100000_00_00_001_001_0_01_0000,
    "InstrDescriptor{256, 208, false}.bits()": 0b000_10000_0_011010_00_00_000_000_0_01_0000,
    "InstrDescriptor{256, 16, true}.bits()": 0b000_10000_0_000010_00_00_001_001_0_01_0000,
    "InstrDescriptor{128, 128, false}.bits()": 0b000_01000_0_010000_00_00_000_000_0_01_0000,
    "InstrDescriptor{128, 64, true, true}.bits()": 0b000_01000_0_001000_10_00_001_001_0_01_0000,
}
# "Tensor Memory Addressing": the lane is in bits 16-31, and the column below.
ADDRESSES = {"tmem_offset(96, 0)": 0x0060_0000, "tmem_offset(16, 496)": 0x0010_01F0}
FIELDS = MATRICES | SHAPES | ADDRESSES


def evaluate(expressions, folder):
    lines = ["#include <iostream>", '#include "attention/tiles.h"', '#include "ptx/tcgen05_descriptors.h"']
    lines += ["using namespace ltx::ptx;", "using ltx::attention::Tcgen05Tiles;", "int main() {"]
    lines += [*(f"std::cout << {each} << ' ';" for each in expressions), "}"]
    command = [find_host_compiler().path, "-std=c++17", f"-I{PROJECT_ROOT}/kernel_src", "-xc++", "-"]
    subprocess.run([*command, "-o", folder / "print"], input="\n".join(lines), text=True, check=True)
    return [int(word) for word in subprocess.check_output([folder / "print"]).split()]


def test_bit_fields(tmp_path):
    assert dict(zip(FIELDS, evaluate(FIELDS, tmp_path), strict=True)) == FIELDS


@pytest.mark.parametrize(("head_dim", "tiles_of_scores"), [(64, 2), (128, 1)])
def test_attention_s_matrices_fit_tensor_memory_side_by_side(tmp_path, head_dim, tiles_of_scores):
    widths = {"s": 128, "p": 64, "o": head_dim}  # a column has one fp32 value, or two of P
    matrices = [(name, group) for name in widths for group in (0, 1)]
    starts = evaluate(
        [f"Tcgen05Tiles<{head_dim}>::{name}_column({group})" for name, group in matrices], tmp_path
    )
    places = {(name, start) for (name, _), start in zip(matrices, starts, strict=True)}
    columns = [column for name, start in places for column in range(start, start + widths[name])]
    assert len(places) == 4 + tiles_of_scores
    assert sorted(columns) == list(range(512))
