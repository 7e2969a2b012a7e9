// The kernels' tile sizes, for the plan and the kernels alike.
#pragma once

#include <type_traits>

#include "gemm/backward.h"
#include "host/integer.h"

namespace ltx::gemm {

// A tile has two halves of 64 rows of weights: neighbours, or the same rows of a GLU's two projections.
constexpr int kHalfN = 64;
constexpr int kTileN = 2 * kHalfN;
constexpr int kTileK = 64;

constexpr int output_tile_n(const Params& p) {
  return p.glu ? kHalfN : kTileN;
}

constexpr int outputs_of(const Params& p) {
  return p.glu ? 1 : p.count;
}

template <class P>
constexpr bool kIsScaled = std::is_base_of_v<ScaledParams, P>;
template <class P>
constexpr bool kIsInt8 = std::is_same_v<P, Int8Params>;
template <class P>
constexpr bool kIsDgrad = std::is_same_v<P, DgradParams>;

constexpr bool has_fp8_output(const Params&) {
  return false;
}

constexpr bool has_fp8_output(const Fp8Params& p) {
  return p.out_scales != nullptr;
}

constexpr int n_tiles(const Params& p) {
  int tiles = 0;
  for (int i = 0; i < outputs_of(p); ++i) tiles += ceil_div(p.projections[i].n, output_tile_n(p));
  return tiles;
}

// On Hopper, a cluster's work unit is two tiles along N, and one or two along M:
//   ping-pong:   a block's consumers take turns, so each epilogue runs under the other's main loop.
//   cooperative: they share x, and the two blocks share the weights. That reads a third less from L2 and
//                saves power, which a long K turns into speed; but the epilogues are exposed.
constexpr int kCluster = 2;
constexpr int kUnitTiles = 2;
// It spreads a GEMM with few tiles, as an adapter's down-projection is, over more of the card.
constexpr int kSingleWaveTileM = 96;
constexpr int kConsumerWarps = 8, kConsumerThreads = 32 * kConsumerWarps;

template <int kTileM_, bool kCooperative_>
struct WgmmaTiles {
  static constexpr int kTileM = kTileM_;
  static constexpr bool kCooperative = kCooperative_;
  static constexpr int kStages = (kTileM <= kSingleWaveTileM ? 6 : kTileM <= 128 ? 5 : 4) - kCooperative;
  // A TileScheduler group has this many units along M, or more if their x is smaller than this.
  static constexpr int kGroupTiles = !kCooperative ? 8 : kTileM <= 192 ? 6 : 5;
  static constexpr int kGroupBytes = 12 << 20;
};

template <int kTileM>
using PingPongTiles = WgmmaTiles<kTileM, false>;
template <int kTileM>
using CooperativeTiles = WgmmaTiles<kTileM, true>;

template <class Tiles>
constexpr int kConsumersPerStage = Tiles::kCooperative ? 2 : 1;

// Calls `body` with each WgmmaTiles that is compiled for the params P.
template <class P, class Body>
constexpr void for_each_wgmma_tiles(Body body) {
  constexpr int kNarrow = kIsInt8<P> ? 160 : 168;  // INT8's wgmma takes multiples of 16
  body(PingPongTiles<kSingleWaveTileM>{}), body(PingPongTiles<128>{}), body(PingPongTiles<kNarrow>{}),
      body(PingPongTiles<176>{}), body(PingPongTiles<192>{});
  body(CooperativeTiles<kNarrow>{}), body(CooperativeTiles<176>{}), body(CooperativeTiles<192>{});
  if constexpr (!kIsScaled<P>) body(CooperativeTiles<208>{});  // it leaves no shared memory for scales
}

template <class Tiles, bool kScaled = false>
constexpr int wgmma_shared_bytes() {
  constexpr int kBarrierBytes = 128;
  return 2 * kTileK * (kConsumersPerStage<Tiles> * kTileN + Tiles::kTileM) * Tiles::kStages +
         2 * kTileN * Tiles::kTileM + kBarrierBytes +
         (kScaled ? (kConsumerWarps + 1) * 4 * Tiles::kTileM : 0);
}

// For Hopper's split-K kernel. A block has its SM to itself: clusters of smaller ones land unevenly.
template <int kTileM_>
struct SplitTiles {
  static constexpr int kTileM = kTileM_;
  static constexpr int kPipelineBytes = 224 << 10, kBarrierBytes = 256;
  static constexpr int kStages = kPipelineBytes / (2 * kTileK * (kTileN + kTileM));
  static constexpr int kGroupTiles = 8;
  static constexpr int kSharedBytes = kPipelineBytes + kBarrierBytes;
};

constexpr int kMaxSplits = 8;

template <class Body>
constexpr void for_each_split_tiles(Body body) {
  body(SplitTiles<32>{}), body(SplitTiles<64>{}), body(SplitTiles<128>{}), body(SplitTiles<256>{});
}

// For Hopper's thin GEMMs. An SM holds two blocks, so that a launch is one wave whatever its clusters.
struct ThinTiles {
  static constexpr int kRows = 128, kColumns = 64, kStages = 4, kBlocks = 2;
  static constexpr int kBarrierBytes = 128;
  static constexpr int kSharedBytes = 2 * kTileK * (kRows + kColumns) * kStages + kBarrierBytes;

  // Those before the GEMM's first, in its first vector.
  static constexpr int skipped_columns(const ThinGemm& gemm) {
    return gemm.first_column % (kVectorBytes / 2);
  }
  static constexpr int column_tiles(const ThinGemm& gemm) {
    return ceil_div(skipped_columns(gemm) + gemm.columns, kColumns);
  }
  static constexpr int units(const ThinGemm& gemm) { return ceil_div(gemm.rows, kRows) * column_tiles(gemm); }
  static constexpr int units(const ThinParams& p) {
    int total = 0;
    for (int i = 0; i < p.count; ++i) total += units(p.gemms[i]);
    return total;
  }
};

// On sm_100, a pair of blocks takes two tiles that are neighbours along N.
struct Tcgen05Tiles {
  static constexpr int kPair = 2;
  static constexpr int kMaxTileM = 256;  // half of tensor memory
  static constexpr int kSubtileM = 16;   // the step of a tile's M, and what an epilogue takes at once
  static constexpr int kStages = 6;
  static constexpr int kEpilogueGroups = 2, kSlots = 4;  // and the staged subtiles of each
  static constexpr int kGroupTiles = 8;
  static constexpr int kBarrierBytes = 512;
  static constexpr int kSharedBytes = 2 * kTileK * (kTileN + kMaxTileM / kPair) * kStages +
                                      2 * kTileN * kSubtileM * kEpilogueGroups * kSlots + kBarrierBytes;
};

// Each warp has 64 x 64 of the tile.
template <int kTileM_, int kStages_>
struct MmaTiles {
  static constexpr int kTileM = kTileM_, kStages = kStages_;
  static constexpr int kWarps = 2 * kTileM / 64;
  // Of a K tile's four steps, those that start loads. A second stage alone is needed soon.
  static constexpr int kLoadSteps = kStages == 2 ? 2 : 4;
  static constexpr int kGroupTiles = 8;
  static constexpr int kSharedBytes = kStages * 2 * kTileK * (kTileN + kTileM);
};

// It fills Turing's 64 KB. Loads pass through registers there, which hold one step's.
struct TuringMmaTiles : MmaTiles<128, 2> {
  static constexpr int kLoadSteps = 4;
};

// For sm_80 and later. Of two that cost the same, the plan takes the first that fits.
template <class Body>
constexpr void for_each_mma_tiles(Body body) {
  body(MmaTiles<256, 3>{}), body(MmaTiles<256, 2>{}), body(MmaTiles<128, 2>{});
}

// A block has 16 rows of weights, and splits K over its warps.
struct GemvTiles {
  static constexpr int kWarps = 8;
  static constexpr int kSteps = 4;                // of 64 bytes a row, that a warp has in flight
  static constexpr int kPrefetchRowBytes = 2048;  // to L2, before the prior kernel has finished
  static constexpr int kBlocks = 2;               // on an SM, at least
};

struct SimtTiles {
  static constexpr int kTileM = 32;
  static constexpr int kGroupTiles = 32;
};

}  // namespace ltx::gemm
