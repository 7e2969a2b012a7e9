// Hopper's epilogue, fed from tensor memory in strips of 16 tokens.
//
// Two crews take turns at a tile's strips. A crew is a warpgroup and two more threads, with a ring of staging
// slots: the filler brings gate and residual by TMA, ahead of the sums; the warpgroup leaves the result in
// the residual's place; the drainer takes it away.
#pragma once

#include "device/tensor_memory.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/tensor_maps.cuh"
#include "gemm/wgmma_sums.cuh"

namespace ltx::gemm {

template <class T>
class Tcgen05Crew {
 public:
  static constexpr int kStrip = Tcgen05Tiles::kStripTokens;
  static constexpr int kSlots = Tcgen05Tiles::kSlots;
  using Sums = WgmmaSums<T, kStrip>;
  using Slot = typename Sums::Staged;

  struct Barriers {
    Pipeline<kSlots> ring;  // from the filler to the warpgroup, and from the drainer back
    uint64_t finished[kSlots];

    __device__ __forceinline__ void init() {
      ring.init(1, 1);
      for (uint64_t& each : finished) ptx::init_barrier(ptx::shared_address(&each), ptx::kWarpgroupSize);
    }
  };

  // What the epilogue needs of a thread's four features.
  struct ByFeature {
    Floats<4> bias, table;
    Floats<4> gates[2];  // with the table, before the boundary and from it on; unless they differ by token
    int gate_boundary;
  };

  __device__ __forceinline__ Tcgen05Crew(const Params& p, const TensorMaps& maps, Slot* slots,
                                         Barriers& barriers, int number)
      : p(p), maps(maps), slots(slots), barriers(barriers), first_token(number * kStrip) {}

  // One thread.
  __device__ __forceinline__ void fill(const Tile& tile, int tokens) {
    for_each_strip(tokens, [&](int token) {
      if (has_token_gate(p)) fill_slot(&maps.gate, tile, token);
      fill_slot(p.residual ? &maps.residual : nullptr, tile, token);
    });
  }

  // One thread.
  __device__ __forceinline__ void drain(const Tile& tile, int tokens) {
    for_each_strip(tokens, [&](int token) {
      if (has_token_gate(p)) drain_slot(0, tile, token);
      drain_slot(p.paired ? 1 : 2, tile, token);
    });
  }

  // The warpgroup, before it waits for the tile's sums.
  __device__ __forceinline__ ByFeature load_by_feature(const Tile& tile) const {
    const int gate_row = tile.first_token / p.tokens_per_gate;
    const int boundary = (gate_row + 1) * p.tokens_per_gate;
    ByFeature own{};
    own.gate_boundary = boundary - tile.first_token;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Projection& projection = p.projections[tile.projection_of(p, i / 2)];
      const int feature = min(tile.first_row_of(p, i / 2) + Sums::row_in_half(i), projection.features - 1);
      const auto value = [&](const Matrix& from, int row) -> float { return row_of<T>(from, row)[feature]; };
      own.bias[i] = bias_of<T>(projection, feature);
      if (p.gate_table) own.table[i] = value(p.gate_table, 0);
      if (!p.gate || has_token_gate(p)) continue;
      own.gates[0][i] = own.table[i] + value(p.gate, gate_row);
      own.gates[1][i] = own.table[i] + value(p.gate, gate_row + (boundary < p.tokens));
    }
    return own;
  }

  // The warpgroup. A warp's lanes of `memory` hold 16 features of the first half, then 16 of the second.
  __device__ __forceinline__ void finish(uint32_t memory, int tokens, const ByFeature& own) {
    for_each_strip(tokens, [&](int token) {
      Sums sums;
      for (int half = 0; half < 2; ++half)
        ptx::load_fragment(sums.halves[half], memory + own_lanes() + ptx::tensor_offset(16 * half, token));
      ptx::wait_for_tensor_loads();
#pragma unroll
      for (int i = 0; i < kStrip; ++i) sums.halves[i / 8][i % 8] += own.bias[i / 8 * 2 + i / 2 % 2];
      sums.activate(p.activation, p.paired);

      if (has_token_gate(p)) {
        sums.join_staged(borrow_slot(), [&](float sum, float gate, int feature) {
          return sum * (gate + own.table[feature]);
        });
        return_slot();
      } else if (p.gate) {
        sums.gate(own.gates, own.gate_boundary - token);
      }
      Slot& slot = borrow_slot();
      if (p.residual) sums.join_staged(slot, [](float sum, float residual, int) { return sum + residual; });
      sums.stage(slot);
      return_slot();
    });
  }

 private:
  const Params& p;
  const TensorMaps& maps;
  Slot* const slots;
  Barriers& barriers;
  const int first_token;
  Cursor<kSlots> at;

  template <class Body>
  __device__ __forceinline__ void for_each_strip(int tokens, Body body) const {
#pragma unroll 1
    for (int token = first_token; token < tokens; token += Tcgen05Tiles::kCrews * kStrip) body(token);
  }

  __device__ __forceinline__ uint32_t finished() const {
    return ptx::shared_address(&barriers.finished[at.stage]);
  }

  __device__ __forceinline__ uint32_t slab(int half) const {
    return slots[at.stage].address() + half * Slot::kSlabBytes;
  }

  __device__ __forceinline__ static int4 box(const Tile& tile, int token, int half) {
    return {tile.first_feature + half * kHalfFeatures, tile.first_token + token, 0, 0};
  }

  __device__ __forceinline__ void fill_slot(const CUtensorMap* contents, const Tile& tile, int token) {
    const uint32_t full = barriers.ring.acquire(at);
    ptx::arrive_expecting(full, contents ? sizeof(Slot) : 0);
    if (contents) {
      for (int half = 0; half < 2; ++half) ptx::load_box(slab(half), *contents, box(tile, token, half), full);
    }
    at.advance();
  }

  __device__ __forceinline__ Slot& borrow_slot() const {
    barriers.ring.wait_until_full(at);
    return slots[at.stage];
  }

  __device__ __forceinline__ void return_slot() {
    ptx::fence_for_async_readers();
    ptx::arrive(finished());
    at.advance();
  }

  __device__ __forceinline__ void drain_slot(int halves, const Tile& tile, int token) {
    ptx::wait(finished(), at.parity);
    for (int half = 0; half < halves; ++half)
      ptx::store_box(maps.outputs[tile.output], box(tile, token, half), slab(half));
    ptx::commit_stores();
    ptx::wait_for_store_sources();
    barriers.ring.release(at, true);
    at.advance();
  }
};

}  // namespace ltx::gemm
