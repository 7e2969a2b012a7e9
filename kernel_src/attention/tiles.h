// The kernels' tile sizes and options, for the plan and the kernels alike. To try others, derive from a
// struct and hide its members: that is what benchmarks/tune does.
#pragma once

#include <algorithm>
#include <type_traits>

#include "attention/api.h"

namespace ltx::attention {

constexpr int kWarpRows = 16;  // of one tensor-core tile

template <int D>
struct WgmmaTiles {
  static constexpr int kHeadDim = D;
  static constexpr int kWarpgroups = D == 64 ? 3 : 2;  // consumers, of 64 queries each
  static constexpr int kBlockN = 128;
  static constexpr int kStages = D == 64 ? 3 : 2;  // of keys, and of values
  static constexpr int kQueryStages = 2;
  static constexpr bool kIntraWGOverlap = D != 64;  // a tile's softmax runs under P V of the tile before
  static constexpr bool kPingPong = D == 64;        // warpgroups take turns at the tensor cores
  static constexpr bool kPersistent = true;
  static constexpr bool kLazyMax = true;  // see Softmax
};

template <class Tiles>
constexpr int wgmma_shared_bytes() {
  constexpr int kRows =
      64 * Tiles::kWarpgroups * (Tiles::kQueryStages + 1) + 2 * Tiles::kStages * Tiles::kBlockN;
  constexpr int kBarrierBytes = 256;
  return 2 * Tiles::kHeadDim * kRows + 4 * Tiles::kStages * Tiles::kBlockN + kBarrierBytes;
}

// The blocks that look for the largest of a sample's values, for an FP8 output.
constexpr int kAmaxBlocks = 128;

template <int D>
struct Tcgen05Tiles {
  static constexpr int kHeadDim = D;
  static constexpr int kGroups = 2, kGroupM = 128;
  static constexpr int kBlockN = 128;
  static constexpr int kStages = D == 64 ? 4 : 2;  // of keys, and of values
  static constexpr int kBlockM = kGroups * kGroupM, kBarrierBytes = 512;
  static constexpr int kSharedBytes =
      2 * D * (kBlockM + 2 * kStages * kBlockN) + 2 * 64 * kBlockM + 4 * kStages * kBlockN + kBarrierBytes;

  // Tensor memory. A head_dim of 128 leaves space for one tile of S, at which the groups take turns.
  static constexpr bool kSharesScores = D > 64;
  static constexpr int s_column(int group) { return kSharesScores ? 0 : group * kBlockN; }
  static constexpr int p_column(int group) { return s_column(kGroups - 1) + kBlockN + group * kBlockN / 2; }
  static constexpr int o_column(int group) { return p_column(kGroups) + group * D; }
};

// All fit Turing's 64 KB.
template <int D>
struct MmaTiles {
  static constexpr int kHeadDim = D;
  static constexpr int kWarps = 4;
  static constexpr int kRowTiles = D <= 128 ? 2 : 1;  // for each warp; two share every read of K and V
  static constexpr int kBlockN = 8192 / D;
};

constexpr bool changes_scores(const Params& p) {
  return p.mask.data || p.softcap != 0.0f;
}

// Reading a mask takes the registers of a second tile of rows.
template <int D>
struct MaskedMmaTiles : MmaTiles<D> {
  static constexpr int kRowTiles = 1;
  static constexpr int kBlockN = std::min(MmaTiles<D>::kBlockN, 64);
};

template <class Tiles>
constexpr int mma_shared_bytes() {
  return 2 * Tiles::kHeadDim * (Tiles::kWarps * Tiles::kRowTiles * kWarpRows + 2 * Tiles::kBlockN);
}

template <int D, bool kTuring>
struct DecodeTiles {
  static constexpr int kHeadDim = D;
  static constexpr int kWarps = D <= 128 ? 4 : 2;
  static constexpr int kBlockN = D == 64 ? 32 : 16;  // for each warp
  static constexpr int kStages = kTuring ? 1 : 3;  // 96 KB: two blocks on an H100's SM, one on an RTX card's
  static constexpr int kPrefetchTiles = 2;         // of each warp, before the prior kernel has finished
  // The next kernel may start when a warp has this many left. Its first reads then fill the gap after this
  // kernel's last, instead of competing with the rest.
  static constexpr int kReleaseTiles = 6;
};

template <class Tiles>
constexpr int decode_shared_bytes() {
  return 2 * Tiles::kHeadDim * 2 * Tiles::kBlockN * Tiles::kStages * Tiles::kWarps;
}

constexpr int kMaxSplits = 64;

struct SimtTiles {
  static constexpr int kWarps = 4;
  static constexpr int kRowsPerWarp = 4;
  static constexpr int kBlockN = 32;
  static constexpr int kRowFloats = kMaxHeadDim + 4;  // padded against bank conflicts
  static constexpr int kSharedBytes = 4 * kRowFloats * (kWarps * kRowsPerWarp + kBlockN);
};

// Calls `body` with the padded head_dim as a type.
template <class Body>
auto dispatch_head_dim(int padded_head_dim, Body body) {
  if (padded_head_dim == 64) return body(std::integral_constant<int, 64>{});
  if (padded_head_dim == 128) return body(std::integral_constant<int, 128>{});
  return body(std::integral_constant<int, 256>{});
}

}  // namespace ltx::attention
