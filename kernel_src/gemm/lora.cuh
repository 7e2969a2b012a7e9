// An adapter's up-projection as further K tiles of a GEMM whose operands come by TMA.
#pragma once

#include "gemm/tensor_maps.cuh"

namespace ltx::gemm {

// The tiles of a work unit share their tile of x. Where they can belong to different projections, each goes
// through the columns of all: outside its own, its weights are out of bounds, which TMA reads as zeros.
struct LoraTiles {
  CUtensorMap x, weight;
  int k_tiles = 0;
  // For each projection, where its first K tile lies.
  int x_columns[kMaxProjections] = {}, weight_columns[kMaxProjections] = {},
      weight_rows[kMaxProjections] = {};

  template <class P>
  Status describe(const P& p, int tile_m) {
    if (!p.lora) return {};
    bool units_mix = p.glu;
    for (int i = 0; i + 1 < p.count; ++i) units_mix |= ceil_div(p.projections[i].n, kTileN) % kUnitTiles != 0;
    const int rank = p.lora.rank, width = p.count * rank;
    k_tiles = ceil_div(units_mix ? width : rank, kTileK);
    int rows = 0;
    for (int i = 0; i < p.count; rows += p.projections[i++].n) {
      x_columns[i] = units_mix ? 0 : i * rank;
      weight_columns[i] = x_columns[i] - i * rank;
      weight_rows[i] = rows;
    }
    const Status status = make_matrix_map(&x, {p.lora.x, width}, p.m, width, tile_m);
    if (!status.ok()) return status;
    return kIsDgrad<P> ? make_matrix_map(&weight, {p.lora.weight, rows}, rank, rows, kTileK)
                       : make_matrix_map(&weight, {p.lora.weight, rank}, rows, rank, kHalfN);
  }
};

}  // namespace ltx::gemm
