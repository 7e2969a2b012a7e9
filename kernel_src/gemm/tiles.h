// The kernels' tile sizes, for the plan and the kernels alike.
#pragma once

#include "gemm/api.h"
#include "host/integer.h"

namespace ltx::gemm {

// A tile has two halves of 64 rows of weights: neighbours, or the same rows of a pair of projections.
constexpr int kHalfFeatures = 64;
constexpr int kTileFeatures = 2 * kHalfFeatures;
constexpr int kTileDepth = 64;

constexpr int features_per_tile(const Params& p) {
  return p.paired ? kHalfFeatures : kTileFeatures;
}

constexpr int outputs_of(const Params& p) {
  return p.paired ? 1 : p.count;
}

constexpr bool has_fp8_output(const Params&) {
  return false;
}

constexpr bool has_fp8_output(const Fp8Params& p) {
  return p.out_scales != nullptr;
}

constexpr int feature_tiles(const Params& p) {
  int tiles = 0;
  for (int i = 0; i < outputs_of(p); ++i) tiles += ceil_div(p.projections[i].features, features_per_tile(p));
  return tiles;
}

template <int kTokens_>
struct WgmmaTiles {
  static constexpr int kTokens = kTokens_;
  static constexpr int kStages = kTokens <= 160 ? 5 : 4;
  static constexpr int kCluster = 2;     // blocks that share each tile of x
  static constexpr int kGroupTiles = 8;  // of tokens; see Scheduler
};

// Calls `body` with the WgmmaTiles of each size that is compiled.
template <class Body>
constexpr void for_each_wgmma_tiles(Body body) {
  body(WgmmaTiles<128>{}), body(WgmmaTiles<168>{}), body(WgmmaTiles<176>{}), body(WgmmaTiles<192>{});
}

template <class Tiles, bool kFp8 = false>
constexpr int wgmma_shared_bytes() {
  constexpr int kBarrierBytes = 128;
  return 2 * kTileDepth * (kTileFeatures + Tiles::kTokens) * Tiles::kStages +
         2 * kTileFeatures * Tiles::kTokens + kBarrierBytes + (kFp8 ? 2 * 4 * Tiles::kTokens : 0);
}

struct MmaTiles {
  static constexpr int kTokens = 128;
  static constexpr int kGroupTiles = 8;
  static constexpr int kSharedBytes =
      2 * 2 * kTileDepth * (kTileFeatures + kTokens);  // two stages: Turing's 64 KB
};

// A block has 16 rows of weights, and its warps take turns along them.
struct GemvTiles {
  static constexpr int kWarps = 8;
  static constexpr int kSteps = 4;             // of 32 columns, that a warp has in flight
  static constexpr int kPrefetchBytes = 2048;  // of each row, before the prior kernel has finished
  static constexpr int kBlocks = 2;            // on an SM, at least
};

struct PlainTiles {
  static constexpr int kTokens = 32;
  static constexpr int kGroupTiles = 32;
};

}  // namespace ltx::gemm
