"""A graph's memory. Memory is lent again once the tensor that had it is gone."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

ALIGNMENT = 512  # as PyTorch's allocator


class Rehearsal:
    """Lends ordinary memory, and notes which loans overlap in time."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._neighbours: list[list[int]] = []
        self._live: set[int] = set()

    def lend(self, sizes: list[int], strides: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        tensor, loan = torch.empty_strided(sizes, strides, dtype=dtype, device=device), len(self._sizes)
        self._sizes.append(tensor.nbytes)
        self._neighbours.append(list(self._live))
        for other in self._neighbours[loan]:
            self._neighbours[other].append(loan)
        self._live.add(loan)
        weakref.finalize(tensor.untyped_storage(), self._live.discard, loan)
        return tensor

    def layout(self) -> list[range]:
        """Each loan's bytes in one slab. The largest comes first, and takes the lowest place that is free."""
        places = [range(0)] * len(self._sizes)
        for loan in sorted(range(len(places)), key=self._sizes.__getitem__, reverse=True):
            start, size = 0, self._sizes[loan]
            for first, end in sorted(
                (places[each].start, places[each].stop) for each in self._neighbours[loan]
            ):
                if first < start + size:
                    start = max(start, -(-end // ALIGNMENT) * ALIGNMENT)
            places[loan] = range(start, start + size)
        return places


class Arena:
    """Loans take their places in a `layout`. Those that have none share buffers of their own size."""

    def __init__(self, layout: Sequence[range] = ()) -> None:
        self.buffers: list[Tensor] = []
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._places, self._slab_bytes = iter(layout), max((each.stop for each in layout), default=0)
        self._slab: Tensor | None = None
        self._taken: set[range] = set()

    def lend(self, sizes: list[int], strides: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        size, place = math.prod(sizes) * dtype.itemsize, next(self._places, range(0))
        tensor = torch.empty(0, dtype=dtype, device=device)
        if not size:
            return tensor.view(sizes)
        # The collector may free a tensor later than it did in the rehearsal.
        is_free = all(each.stop <= place.start or place.stop <= each.start for each in list(self._taken))
        loan = self._of_slab(place, device) if is_free and size == len(place) else self._of_size(size, device)
        return tensor.set_(loan, 0, sizes, strides)

    def _of_slab(self, place: range, device: torch.device) -> torch.UntypedStorage:
        if self._slab is None:
            self._slab = self._allocate(self._slab_bytes, device)
        # A storage of its own, which lives as long as any view does.
        loan = self._slab.untyped_storage()[place.start : place.stop]
        self._taken.add(place)
        weakref.finalize(loan, self._taken.discard, place)
        return loan

    def _of_size(self, size: int, device: torch.device) -> torch.UntypedStorage:
        free = self._free[size]
        buffer = free.pop() if free else self._allocate(size, device)
        loan = buffer.untyped_storage()[:]
        weakref.finalize(loan, free.append, buffer)
        return loan

    def _allocate(self, size: int, device: torch.device) -> Tensor:
        self.buffers.append(torch.empty(size, dtype=torch.uint8, device=device))
        return self.buffers[-1]
