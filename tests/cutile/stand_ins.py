"""In place of `cuda.tile.launch`, with no GPU: compile the kernel, or act it out in PyTorch."""

import io
import itertools

import torch


def compile_for(arch, kernel, arguments):
    """The cubin, for tensors that are aligned as these are."""
    import cuda.tile as ct
    from cuda.tile import compilation

    def constraint(value):
        if not torch.is_tensor(value):
            return compilation.ScalarConstraint(ct.float32) if isinstance(value, float) else value
        return compilation.ArrayConstraint(
            getattr(ct, str(value.dtype).removeprefix("torch.")),
            value.dim(),
            index_dtype=ct.int32,
            stride_lower_bound_incl=0,
            alias_groups=(),
            may_alias_internally=False,
            stride_constant=[1 if stride == 1 else None for stride in value.stride()],
            stride_divisible_by=[1 if stride % 8 else 8 for stride in value.stride()],
            shape_divisible_by=[1 if side % 16 else 16 for side in value.shape],
            base_addr_divisible_by=16,
        )

    convention, cubin = compilation.CallingConvention.cutile_python_v1(), io.BytesIO()
    signature = compilation.KernelSignature(list(map(constraint, arguments)), convention)
    compilation.export_kernel(kernel, [signature], cubin, gpu_code=f"sm_{arch}", output_format="cubin")
    return cubin.getvalue()


def _window(array, index, shape):
    """The part of the array under a tile, and the part of the tile over it."""
    assert all(0 <= i * side < size for i, side, size in zip(index, shape, array.shape, strict=True))
    part = array[tuple(slice(i * side, (i + 1) * side) for i, side in zip(index, shape, strict=True))]
    return part, tuple(map(slice, part.shape))


class TorchTiles:
    """Stands for the `cuda.tile` module inside a kernel, as its documentation describes it."""

    def __getattr__(self, name):
        return getattr(torch, name)

    def run(self, grid, kernel, arguments):
        self.num_blocks = grid.__getitem__
        for block in itertools.product(*map(range, grid)):
            self.bid = block.__getitem__
            kernel._annotated_function.pyfunc(*arguments)

    def load(self, array, index, shape, padding_mode, allow_tma=True):
        assert padding_mode.name == "ZERO"
        part, inside = _window(array, index, shape)
        tile = array.new_zeros(shape)
        tile[inside] = part
        return tile

    def store(self, array, index, tile, allow_tma=True):
        part, inside = _window(array, index, tile.shape)
        part.copy_(tile[inside])

    def cdiv(self, count, size):
        return -(-count // size)

    def astype(self, tile, dtype):
        return tile.to(dtype)

    def full(self, shape, value, dtype):
        return torch.full(shape, value, dtype=dtype)

    def zeros(self, shape, dtype):
        return self.full(shape, 0, dtype)

    def max(self, tile, axis, keepdims):
        return tile.amax(axis, keepdims)

    def exp2(self, tile, flush_to_zero):
        return tile.exp2()

    def mma(self, left, right, acc):
        return acc + left.float() @ right.float()
