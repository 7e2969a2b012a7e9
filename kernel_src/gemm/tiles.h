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

// On Hopper, a cluster's unit of work is two tiles wide in features, and one or two in tokens:
//   one abreast: a block's consumers take turns, so each epilogue runs under the other's main loop.
//   two abreast: they share x, and the two blocks share the weights. That reads a third less from L2 and
//                saves power, which a long sum turns into speed; but the epilogues are in the open.
constexpr int kCluster = 2;
constexpr int kUnitTiles = 2;

template <int kTokens_, int kAbreast_>
struct WgmmaTiles {
  static constexpr int kTokens = kTokens_;
  static constexpr int kAbreast = kAbreast_;
  static constexpr int kStages = (kTokens <= 128 ? 6 : 5) - kAbreast;
  // A Scheduler group has this many units of tokens, or more if their x is smaller than this.
  static constexpr int kGroupTiles = kAbreast == 1 ? 8 : kTokens <= 192 ? 6 : 5;
  static constexpr int kGroupBytes = 12 << 20;
};

// Calls `body` with each WgmmaTiles that is compiled.
template <bool kFp8, class Body>
constexpr void for_each_wgmma_tiles(Body body) {
  body(WgmmaTiles<128, 1>{}), body(WgmmaTiles<168, 1>{}), body(WgmmaTiles<176, 1>{}),
      body(WgmmaTiles<192, 1>{});
  body(WgmmaTiles<168, 2>{}), body(WgmmaTiles<176, 2>{}), body(WgmmaTiles<192, 2>{});
  if constexpr (!kFp8) body(WgmmaTiles<208, 2>{});  // it leaves no room for scales
}

template <class Tiles, bool kFp8 = false>
constexpr int wgmma_shared_bytes() {
  constexpr int kBarrierBytes = 128;
  return 2 * kTileDepth * (Tiles::kAbreast * kTileFeatures + Tiles::kTokens) * Tiles::kStages +
         2 * kTileFeatures * Tiles::kTokens + kBarrierBytes + (kFp8 ? 2 * 4 * Tiles::kTokens : 0);
}

// On sm_100, a pair of blocks takes two tiles of features for the same tokens.
struct Tcgen05Tiles {
  static constexpr int kPair = 2;
  static constexpr int kMaxTokens = 256;  // half of tensor memory
  static constexpr int kStripTokens =
      16;  // the step of a product's width, and what an epilogue takes at once
  static constexpr int kStages = 6;
  static constexpr int kCrews = 2, kSlots = 4;  // of the epilogue, and the staged strips of each
  static constexpr int kGroupTiles = 8;
  static constexpr int kBarrierBytes = 512;
  static constexpr int kSharedBytes = 2 * kTileDepth * (kTileFeatures + kMaxTokens / kPair) * kStages +
                                      2 * kTileFeatures * kStripTokens * kCrews * kSlots + kBarrierBytes;
};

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

struct SimtTiles {
  static constexpr int kTokens = 32;
  static constexpr int kGroupTiles = 32;
};

}  // namespace ltx::gemm
