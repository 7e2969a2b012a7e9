// The sizes to tune, and the shared memory that follows from them.
#pragma once

#include <algorithm>
#include <cstdint>

#include "qr/api.h"

namespace ltx::qr {

struct Tuning {
  // A strip that is not about to be factored takes this many panels at once, between one read and one write.
  static constexpr int kDelay = 4;
  // A block factors a whole matrix if that has at most this many strips, or there are this many for each SM.
  static constexpr int kOneLaunchStrips = 4, kOneLaunchMatrices = 2;
  // The squares that a block can hold in registers. Sixteen take half of an SM's.
  static constexpr int kSmallSlots = 4, kMediumSlots = 8, kLargeSlots = 16;
  // The squares whose MMAs are interleaved, and skipped only together.
  static constexpr int kGroup = 2;
  static constexpr int kTallRowsPerPart = 128, kTallMaxParts = 128, kTallBlocksPerMultiprocessor = 4;
};

// Each warp takes eight rows of every square.
constexpr int kWarps = 4, kThreads = 128, kWarpRows = kWidth / kWarps;
constexpr int kSquare = kWidth * kWidth;
constexpr int kMaxClusterBlocks = 8;

template <int kArchOf, int kSlotsOf>
struct Config {
  static constexpr int kArch = kArchOf, kSlots = kSlotsOf;
  static constexpr bool kTensorCores = kArch >= 80;
  static constexpr bool kCluster = kArch >= 90;
  static constexpr int kGroup = kTensorCores ? Tuning::kGroup : 1;
  static constexpr int kMinBlocks = kSlots > Tuning::kSmallSlots ? 2 : 3;  // on an SM; more would spill
  static_assert(kSlots % kGroup == 0);
};

// The dynamic shared memory is these in order: the second in clusters only, then a square for each slot.
struct alignas(16) BlockMemory {
  float partials[kWarps][kSquare];     // of V^T C
  float weights[kSquare];              // T^T V^T C
  float triangle[kWidth][kWidth + 4];  // T in an update, and what it is made from in a factorisation
  float column_partials[2][kWarps][kWidth];
  float pivot_row[2][kWidth];
};

struct alignas(16) ClusterMemory {
  float shares[kSquare + 4 * kMaxClusterBlocks];  // every block's part of the sums that this one adds
  float sum[kSquare];
  float columns[2][kMaxClusterBlocks][2 * kWidth];  // each block's sum and pivot, in pairs
  uint64_t barriers[2];
  char padding[112];  // keeps the rows of the squares on lines of 128 bytes
};

constexpr int shared_bytes(int slots, bool cluster) {
  return sizeof(BlockMemory) + (cluster ? sizeof(ClusterMemory) : 0) + slots * kSquare * sizeof(float);
}

// The blocks that hold a strip between them.
struct TeamShape {
  int slots = 0, blocks = 1;
};

constexpr int max_slots(int arch) {
  return arch >= 80 ? Tuning::kLargeSlots : Tuning::kMediumSlots;
}

constexpr int max_squares(int arch) {
  return max_slots(arch) * (arch >= 90 ? kMaxClusterBlocks : 1);
}

constexpr TeamShape team_for(int squares) {
  for (int slots : {Tuning::kSmallSlots, Tuning::kMediumSlots}) {
    if (squares <= slots) return {slots, 1};
  }
  return {Tuning::kLargeSlots, ceil_div(squares, Tuning::kLargeSlots)};
}

// A matrix's scratch in a tall panel: the columns' scales, then twice the pivot row and each part's sums.
constexpr int tall_panel_scratch(int parts) {
  return kWidth * (1 + 2 * (1 + parts));
}

}  // namespace ltx::qr
