// Hopper's epilogue, fed from tensor memory in subtiles of 16 rows.
//
// Two groups take turns at the subtiles. A group is a warpgroup and two more threads, with a pipeline of
// staging slots: the loader brings gate and residual by TMA, ahead of the accumulators; the warpgroup leaves
// the result in the residual's place; the storer writes it out.
#pragma once

#include "device/tensor_memory.cuh"
#include "gemm/tensor_maps.cuh"
#include "gemm/tile_scheduler.cuh"
#include "gemm/wgmma_accumulator.cuh"

namespace ltx::gemm {

template <class T>
class Tcgen05EpilogueGroup {
 public:
  static constexpr int kSubtileM = Tcgen05Tiles::kSubtileM;
  static constexpr int kSlots = Tcgen05Tiles::kSlots;
  using Accumulator = WgmmaAccumulator<T, kSubtileM>;
  using Slot = typename Accumulator::Staged;

  struct Barriers {
    Pipeline<kSlots> pipeline;  // from the loader to the warpgroup, and from the storer back
    uint64_t finished[kSlots];

    __device__ __forceinline__ void init() {
      pipeline.init(1, 1);
      for (uint64_t& each : finished) ptx::mbarrier_init(ptx::shared_address(&each), ptx::kWarpgroupSize);
    }
  };

  // What the epilogue needs of a thread's four columns.
  struct ColumnValues {
    Floats<4> bias, table;
    Floats<4> gates[2];  // with the table, before the boundary and from it on; unless they differ by row
    int gate_boundary;
  };

  __device__ __forceinline__ Tcgen05EpilogueGroup(const Params& p, const TensorMaps& maps, Slot* slots,
                                                  Barriers& barriers, int number)
      : p(p), maps(maps), slots(slots), barriers(barriers), m_start(number * kSubtileM) {}

  // One thread.
  __device__ __forceinline__ void load(const Tile& tile, int rows) {
    for_each_subtile(rows, [&](int m_idx) {
      if (has_per_row_gate(p)) load_slot(&maps.gate, tile, m_idx);
      load_slot(p.residual ? &maps.residual : nullptr, tile, m_idx);
    });
  }

  // One thread.
  __device__ __forceinline__ void store(const Tile& tile, int rows) {
    for_each_subtile(rows, [&](int m_idx) {
      if (has_per_row_gate(p)) store_slot(0, tile, m_idx);
      store_slot(p.glu ? 1 : 2, tile, m_idx);
    });
  }

  // The warpgroup, before it waits for the tile's accumulators.
  __device__ __forceinline__ ColumnValues load_column_values(const Tile& tile) const {
    const int gate_row = tile.m_start / p.rows_per_gate;
    const int boundary = (gate_row + 1) * p.rows_per_gate;
    ColumnValues own{};
    own.gate_boundary = boundary - tile.m_start;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Projection& projection = p.projections[tile.projection_of(p, i / 2)];
      const int n_idx = min(tile.first_row_of(p, i / 2) + Accumulator::row_in_half(i), projection.n - 1);
      const auto value = [&](const Matrix& from, int row) -> float { return row_of<T>(from, row)[n_idx]; };
      own.bias[i] = bias_of<T>(projection, n_idx);
      if (p.gate_table) own.table[i] = value(p.gate_table, 0);
      if (!p.gate || has_per_row_gate(p)) continue;
      own.gates[0][i] = own.table[i] + value(p.gate, gate_row);
      own.gates[1][i] = own.table[i] + value(p.gate, gate_row + (boundary < p.m));
    }
    return own;
  }

  // The warpgroup. A warp's lanes of `tmem` hold 16 columns of the first half, then 16 of the second.
  __device__ __forceinline__ void finish(uint32_t tmem, int rows, const ColumnValues& own) {
    for_each_subtile(rows, [&](int m_idx) {
      Accumulator acc;
      for (int half = 0; half < 2; ++half)
        ptx::tmem_load_fragment(acc.halves[half],
                                tmem + warp_tmem_offset() + ptx::tmem_offset(16 * half, m_idx));
      ptx::tmem_wait_load();
#pragma unroll
      for (int i = 0; i < kSubtileM; ++i) acc.halves[i / 8][i % 8] += own.bias[i / 8 * 2 + i / 2 % 2];
      acc.activate(p.activation, p.glu);

      if (has_per_row_gate(p)) {
        acc.combine_staged(acquire_slot(), [&](float value, float gate, int column) {
          return value * (gate + own.table[column]);
        });
        release_slot();
      } else if (p.gate) {
        acc.gate(own.gates, own.gate_boundary - m_idx);
      }
      Slot& slot = acquire_slot();
      if (p.residual)
        acc.combine_staged(slot, [](float value, float residual, int) { return value + residual; });
      acc.stage(slot);
      release_slot();
    });
  }

 private:
  const Params& p;
  const TensorMaps& maps;
  Slot* const slots;
  Barriers& barriers;
  const int m_start;
  PipelineState<kSlots> state;

  template <class Body>
  __device__ __forceinline__ void for_each_subtile(int rows, Body body) const {
#pragma unroll 1
    for (int m_idx = m_start; m_idx < rows; m_idx += Tcgen05Tiles::kEpilogueGroups * kSubtileM) body(m_idx);
  }

  __device__ __forceinline__ uint32_t finished() const {
    return ptx::shared_address(&barriers.finished[state.stage]);
  }

  __device__ __forceinline__ uint32_t slab(int half) const {
    return slots[state.stage].address() + half * Slot::kSlabBytes;
  }

  __device__ __forceinline__ static int4 box(const Tile& tile, int m_idx, int half) {
    return {tile.n_start + half * kHalfN, tile.m_start + m_idx, 0, 0};
  }

  __device__ __forceinline__ void load_slot(const CUtensorMap* contents, const Tile& tile, int m_idx) {
    const uint32_t full = barriers.pipeline.producer_acquire(state);
    ptx::mbarrier_arrive_expect_tx(full, contents ? sizeof(Slot) : 0);
    if (contents) {
      for (int half = 0; half < 2; ++half) ptx::tma_load(slab(half), *contents, box(tile, m_idx, half), full);
    }
    state.advance();
  }

  __device__ __forceinline__ Slot& acquire_slot() const {
    barriers.pipeline.consumer_wait(state);
    return slots[state.stage];
  }

  __device__ __forceinline__ void release_slot() {
    ptx::fence_proxy_async();
    ptx::mbarrier_arrive(finished());
    state.advance();
  }

  __device__ __forceinline__ void store_slot(int halves, const Tile& tile, int m_idx) {
    ptx::mbarrier_wait(finished(), state.phase);
    for (int half = 0; half < halves; ++half)
      ptx::tma_store(maps.outputs[tile.output], box(tile, m_idx, half), slab(half));
    ptx::tma_store_commit();
    ptx::tma_store_wait();
    barriers.pipeline.consumer_release(state, true);
    state.advance();
  }
};

}  // namespace ltx::gemm
