#include <limits>

#include "gemm/tiles.h"

namespace ltx::gemm {
namespace {

// Of a unit, fitted to Hopper cards at their power limit. One is what one more token costs in one step.
template <class Tiles>
int64_t unit_cost(const Params& p) {
  constexpr int kPerTile = Tiles::kAbreast == 1 ? 48 : 31;  // a narrow tile reads more for each product
  const int open_epilogues = p.residual ? 3200 : 1600;
  return int64_t{Tiles::kAbreast} * (Tiles::kTokens + kPerTile) * ceil_div(p.depth, kTileDepth) +
         (Tiles::kAbreast - 1) * open_epilogues;
}

bool is_aligned(const Matrix& matrix, int rows) {
  return reinterpret_cast<uintptr_t>(matrix.data) % kVectorBytes == 0 &&
         (rows == 1 || (matrix.stride > 0 && matrix.stride % 8 == 0));
}

bool fits_tensor_cores(const Params& p, const DeviceFacts& device) {
  bool fits =
      has_tensor_cores(device, p.dtype) && p.depth > 0 && p.depth % 8 == 0 && is_aligned(p.x, p.tokens);
  for (int i = 0; i < p.count; ++i) fits &= is_aligned(p.projections[i].weight, p.projections[i].features);
  return fits;
}

// The width that takes the least time over all rounds.
Plan plan_tcgen05(const Params& p, const DeviceFacts& device) {
  using Tiles = Tcgen05Tiles;
  constexpr int kPerTile = 64;  // the weights' loads, counted in tokens: an estimate, never measured
  const bool gates_are_close = p.tokens_per_gate > 1 && p.tokens_per_gate < Tiles::kMaxTokens;
  Plan best{Kernel::kTcgen05, false, 0, Tiles::kSharedBytes};
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int tokens = gates_are_close ? kMinTokensPerGate : Tiles::kMaxTokens; tokens > 0;
       tokens -= Tiles::kStripTokens) {
    static_assert(kMinTokensPerGate % Tiles::kStripTokens == 0);
    const int64_t units = int64_t{ceil_div(p.tokens, tokens)} * ceil_div(feature_tiles(p), Tiles::kPair);
    const int64_t cost = ceil_div(units, device.multiprocessors / Tiles::kPair) * (tokens + kPerTile);
    if (cost < least) least = cost, best.tile_tokens = tokens;
  }
  return best;
}

template <bool kFp8>
Plan plan_tiles(const Params& p, const DeviceFacts& device) {
  if (!fits_tensor_cores(p, device)) return {Kernel::kSimt, false, SimtTiles::kTokens, 0};
  if (!kFp8 && device.arch == 100 && has_aligned_outputs(p)) return plan_tcgen05(p, device);
  if (device.arch != 90 || !has_aligned_outputs(p)) {
    return {Kernel::kMma, device.arch < 80, MmaTiles::kTokens, MmaTiles::kSharedBytes};
  }

  Plan best;
  int64_t least = std::numeric_limits<int64_t>::max();
  for_each_wgmma_tiles<kFp8>([&](auto tiles) {
    using Tiles = decltype(tiles);
    const int64_t units = int64_t{ceil_div(p.tokens, Tiles::kAbreast * Tiles::kTokens)} *
                          ceil_div(feature_tiles(p), kUnitTiles);
    const int64_t cost = ceil_div(units, device.multiprocessors / kCluster) * unit_cost<Tiles>(p);
    if (cost >= least) return;
    least = cost;
    best = {Kernel::kWgmma, false, Tiles::kTokens, wgmma_shared_bytes<Tiles, kFp8>(), Tiles::kAbreast};
  });
  return best;
}

}  // namespace

bool has_aligned_outputs(const Params& p) {
  bool aligned = true;
  for (int i = 0; i < p.count; ++i) aligned &= p.projections[i].features % vector_lanes(p.dtype) == 0;
  return aligned;
}

Plan make_plan(const Params& p, const DeviceFacts& device) {
  if (p.tokens > kMaxGemvTokens || !fits_tensor_cores(p, device)) return plan_tiles<false>(p, device);
  return {Kernel::kGemv, device.arch < 80, round_up(p.tokens, 8), 0};
}

Plan make_plan(const Fp8Params& p, const DeviceFacts& device) {
  return plan_tiles<true>(p, device);
}

}  // namespace ltx::gemm
