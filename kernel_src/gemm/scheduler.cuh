// The order of the tiles. A group of token tiles goes through all the weights before the next group
// starts, so the tiles in flight form a near-square patch whose inputs share L2.
#pragma once

#include <algorithm>

#include "device/integer.cuh"
#include "gemm/tiles.h"

namespace ltx::gemm {

struct Tile {
  int first_token;
  int output;         // which projection's
  int first_feature;  // may be past the end: a cluster's last block can have nothing to do

  // The projection that a half of the tile reads, and its first row there.
  __device__ __forceinline__ int projection_of(const Params& p, int half) const {
    return p.paired ? half : output;
  }
  __device__ __forceinline__ int first_row_of(const Params& p, int half) const {
    return first_feature + (p.paired ? 0 : half * kHalfFeatures);
  }
};

// A unit is `cluster` neighbouring tiles of features for the same tokens.
class Scheduler {
 public:
  Scheduler(const Params& p, int tile_tokens, int group_tiles, int cluster = 1)
      : tile_tokens_(tile_tokens), cluster_(cluster) {
    const int token_tiles = ceil_div(p.tokens, tile_tokens);
    const int columns = ceil_div(feature_tiles(p), cluster);
    units_ = token_tiles * columns;
    full_groups_ = token_tiles / group_tiles;
    group_units_ = Divisor<uint32_t>(group_tiles * columns);
    group_tiles_ = Divisor<uint32_t>(group_tiles);
    last_group_tiles_ = Divisor<uint32_t>(std::max(token_tiles % group_tiles, 1));
  }

  __host__ __device__ uint32_t units() const { return units_; }

  __device__ __forceinline__ Tile tile(const Params& p, uint32_t unit, int rank = 0) const {
    const auto [group, within] = divide(unit, group_units_);
    const auto [column, row] = divide(within, group < full_groups_ ? group_tiles_ : last_group_tiles_);
    const int width = features_per_tile(p);
    Tile tile{static_cast<int>(group * group_tiles_.value + row) * tile_tokens_, 0,
              static_cast<int>(column * cluster_ + rank) * width};
    while (tile.output + 1 < outputs_of(p) && tile.first_feature >= p.projections[tile.output].features) {
      tile.first_feature -= round_up(p.projections[tile.output++].features, kTileFeatures);
    }
    return tile;
  }

 private:
  int tile_tokens_, cluster_;
  uint32_t units_, full_groups_;
  Divisor<uint32_t> group_units_, group_tiles_, last_group_tiles_;
};

}  // namespace ltx::gemm
