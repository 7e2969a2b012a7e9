// The order of the tiles. A group of M tiles goes through all the weights before the next group
// starts, so the tiles in flight form a near-square patch whose inputs share L2.
#pragma once

#include <algorithm>

#include "device/integer.cuh"
#include "gemm/tiles.h"

namespace ltx::gemm {

struct Tile {
  int m_start;
  int output;   // which projection's
  int n_start;  // may be past the end: a cluster's last block can have nothing to do

  // The projection that a half of the tile reads, and its first row there.
  __device__ __forceinline__ int projection_of(const Params& p, int half) const {
    return p.glu ? half : output;
  }
  __device__ __forceinline__ int first_row_of(const Params& p, int half) const {
    return n_start + (p.glu ? 0 : half * kHalfN);
  }
  __device__ __forceinline__ bool has_rows(const Params& p, int half) const {
    return first_row_of(p, half) < p.projections[output].n;
  }
};

// A work unit is `cluster` tiles that are neighbours along N.
class TileScheduler {
 public:
  TileScheduler(const Params& p, int tile_m, int group_tiles, int cluster = 1)
      : tile_m_(tile_m), cluster_(cluster) {
    const int m_tiles = ceil_div(p.m, tile_m);
    const int columns = ceil_div(n_tiles(p), cluster);
    units_ = m_tiles * columns;
    full_groups_ = m_tiles / group_tiles;
    group_units_ = Divisor<uint32_t>(group_tiles * columns);
    group_tiles_ = Divisor<uint32_t>(group_tiles);
    last_group_tiles_ = Divisor<uint32_t>(std::max(m_tiles % group_tiles, 1));
  }

  __host__ __device__ uint32_t units() const { return units_; }

  __device__ __forceinline__ Tile tile(const Params& p, uint32_t unit, int rank = 0) const {
    const auto [group, within] = divide(unit, group_units_);
    const auto [column, row] = divide(within, group < full_groups_ ? group_tiles_ : last_group_tiles_);
    const int width = output_tile_n(p);
    Tile tile{static_cast<int>(group * group_tiles_.value + row) * tile_m_, 0,
              static_cast<int>(column * cluster_ + rank) * width};
    while (tile.output + 1 < outputs_of(p) && tile.n_start >= p.projections[tile.output].n) {
      tile.n_start -= round_up(p.projections[tile.output++].n, kTileN);
    }
    return tile;
  }

 private:
  int tile_m_, cluster_;
  uint32_t units_, full_groups_;
  Divisor<uint32_t> group_units_, group_tiles_, last_group_tiles_;
};

}  // namespace ltx::gemm
