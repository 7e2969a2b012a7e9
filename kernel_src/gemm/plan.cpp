#include <algorithm>
#include <limits>

#include "gemm/tiles.h"

namespace ltx::gemm {
namespace {

// Of a unit, fitted to Hopper cards at their power limit. One is what one more row costs in one K tile.
template <class Tiles>
int64_t unit_cost(const Params& p) {
  constexpr int kPerTile = Tiles::kCooperative ? 31 : 48;  // a narrow tile reads more for each MMA
  const int exposed_epilogues = p.residual ? 3200 : 1600;
  return int64_t{kConsumersPerStage<Tiles>} * (Tiles::kTileM + kPerTile) * ceil_div(p.k, kTileK) +
         Tiles::kCooperative * exposed_epilogues;
}

bool is_aligned(const Matrix& matrix, int rows) {
  return reinterpret_cast<uintptr_t>(matrix.data) % kVectorBytes == 0 &&
         (rows == 1 || (matrix.stride > 0 && matrix.stride % 8 == 0));
}

bool fits_tensor_cores(const Params& p, const DeviceFacts& device) {
  bool fits = has_tensor_cores(device, p.dtype) && p.k > 0 && p.k % 8 == 0 && is_aligned(p.x, p.m);
  for (int i = 0; i < p.count; ++i) fits &= is_aligned(p.projections[i].weight, p.projections[i].n);
  return fits;
}

// The tile M that takes the least time over all waves.
Plan plan_tcgen05(const Params& p, const DeviceFacts& device) {
  using Tiles = Tcgen05Tiles;
  constexpr int kPerTile = 64;  // the weights' loads, counted in rows: an estimate, never measured
  const bool gates_are_close = p.rows_per_gate > 1 && p.rows_per_gate < Tiles::kMaxTileM;
  Plan best{Kernel::kTcgen05, false, 0, Tiles::kSharedBytes};
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int tile_m = gates_are_close ? kMinRowsPerGate : Tiles::kMaxTileM; tile_m > 0;
       tile_m -= Tiles::kSubtileM) {
    static_assert(kMinRowsPerGate % Tiles::kSubtileM == 0);
    const int64_t units = int64_t{ceil_div(p.m, tile_m)} * ceil_div(n_tiles(p), Tiles::kPair);
    const int64_t cost = ceil_div(units, device.multiprocessors / Tiles::kPair) * (tile_m + kPerTile);
    if (cost < least) least = cost, best.tile_m = tile_m;
  }
  return best;
}

Plan plan_mma(const Params& p, const DeviceFacts& device) {
  constexpr int kPerTile = 16;  // the weights' loads, counted in rows
  constexpr int kExposed = 4;   // K tiles, that a start and an epilogue cost a block that is alone on its SM
  Plan best;
  int64_t least = std::numeric_limits<int64_t>::max();
  for_each_mma_tiles([&](auto tiles) {
    using Tiles = decltype(tiles);
    const int64_t units = int64_t{ceil_div(p.m, Tiles::kTileM)} * n_tiles(p);
    const bool is_alone = 2 * Tiles::kSharedBytes > max_shared_bytes(device) || Tiles::kTileM > kTileN;
    const int64_t cost = ceil_div(units, device.multiprocessors) * (Tiles::kTileM + kPerTile) *
                         (ceil_div(p.k, kTileK) + is_alone * kExposed);
    if (cost >= least || Tiles::kSharedBytes > max_shared_bytes(device)) return;
    least = cost;
    best = {Kernel::kMma, device.arch < 80, Tiles::kTileM, Tiles::kSharedBytes, Tiles::kStages};
  });
  return best;
}

struct CostedPlan {
  Plan plan;
  int64_t cost = std::numeric_limits<int64_t>::max();  // in the units of `unit_cost`
};

CostedPlan plan_split(const Params& p, const DeviceFacts& device) {
  constexpr int kPerTile = 76, kMergePerRow = 10;
  constexpr int kMaxWaves = 2;  // where the persistent kernel competes, which hides its epilogues
  CostedPlan best;
  for_each_split_tiles([&](auto tiles) {
    using Tiles = decltype(tiles);
    for (const int splits : {1, 2, 3, 4, 6, kMaxSplits}) {
      // A cluster lies within one GPC, so larger ones leave SMs over.
      const int eighths = splits <= 2 ? 8 : splits == 6 ? 6 : 7;
      const int clusters = device.multiprocessors * eighths / 8 / splits, k_tiles = ceil_div(p.k, kTileK);
      if (splits > k_tiles || clusters == 0) break;
      const int64_t waves = ceil_div(int64_t{ceil_div(p.m, Tiles::kTileM)} * n_tiles(p), clusters);
      const int64_t cost = waves * (int64_t{ceil_div(k_tiles, splits)} * (Tiles::kTileM + kPerTile) +
                                    (splits > 1) * kMergePerRow * Tiles::kTileM);
      if (cost >= best.cost || (p.m > kMaxDecodeM && waves > kMaxWaves)) continue;
      best = {{Kernel::kSplitK, false, Tiles::kTileM, Tiles::kSharedBytes, Tiles::kStages, false, splits},
              cost};
    }
  });
  return best;
}

// `best` unless a tile of the persistent kernel costs less.
template <class P>
Plan plan_wgmma(const P& p, const DeviceFacts& device, CostedPlan best = {}) {
  for_each_wgmma_tiles<P>([&](auto tiles) {
    using Tiles = decltype(tiles);
    const int64_t units =
        int64_t{ceil_div(p.m, kConsumersPerStage<Tiles> * Tiles::kTileM)} * ceil_div(n_tiles(p), kUnitTiles);
    const int64_t waves = ceil_div(units, device.multiprocessors / kCluster);
    const int64_t cost = waves * unit_cost<Tiles>(p);
    if (cost >= best.cost || (Tiles::kTileM == kSingleWaveTileM && waves > 1)) return;
    best.cost = cost;
    best.plan = {Kernel::kWgmma, false,
                 Tiles::kTileM,  wgmma_shared_bytes<Tiles, kIsScaled<P>>(),
                 Tiles::kStages, Tiles::kCooperative};
  });
  return best.plan;
}

template <class P>
Plan plan_tiles(const P& p, const DeviceFacts& device) {
  if (!fits_tensor_cores(p, device)) return {Kernel::kSimt, false, SimtTiles::kTileM, 0};
  if (!kIsScaled<P> && !p.lora && device.arch == 100 && has_aligned_outputs(p))
    return plan_tcgen05(p, device);
  if (device.arch != 90 || !has_aligned_outputs(p)) return plan_mma(p, device);

  constexpr int kMaxSplitM = 1024;  // but for an adapter's down-projection, which is one tile wide
  const bool may_split = !kIsScaled<P> && !p.lora.rounds_first && (p.m <= kMaxSplitM || n_tiles(p) == 1);
  const CostedPlan best = may_split ? plan_split(p, device) : CostedPlan{};
  if (may_split && p.m <= kMaxDecodeM) return best.plan;
  return plan_wgmma(p, device, best);
}

}  // namespace

bool has_aligned_outputs(const Params& p) {
  bool aligned = true;
  for (int i = 0; i < p.count; ++i) aligned &= p.projections[i].n % vector_lanes(p.dtype) == 0;
  return aligned;
}

Plan make_plan(const DecodeParams& p, const DeviceFacts& device) {
  const bool is_gemv = (p.m <= kMaxGemvM && !p.lora.rounds_first) || p.has_8_bit_weights();
  if (!is_gemv || !fits_tensor_cores(p, device)) return plan_tiles<Params>(p, device);
  return {Kernel::kGemv, device.arch < 80, p.m <= 8 ? 8 : kMaxGemvM, 0};
}

Plan make_plan(const Fp8Params& p, const DeviceFacts& device) {
  return plan_tiles(p, device);
}

Plan make_plan(const Int8Params& p, const DeviceFacts& device) {
  return plan_tiles(p, device);
}

void DgradParams::add(const Layer& layer) {
  layers[layer_count++] = layer;
  k += round_up(layer.n, kTileK);
}

Plan make_plan(const DgradParams& p, const DeviceFacts& device) {
  return device.arch == 90 ? plan_wgmma(p, device) : Plan{};
}

Plan make_plan(const ThinParams& p, const DeviceFacts& device) {
  constexpr int kMinKTiles = 4;  // of a split
  if (device.arch != 90) return {};
  int k = 0;
  for (int i = 0; i < p.count; ++i) k = std::max(k, p.gemms[i].k);
  const int blocks = device.multiprocessors * 5 / 4;  // enough to fill the bus; more only lengthen the sum
  const int splits =
      std::clamp(std::min(blocks / ThinTiles::units(p), k / kTileK / kMinKTiles), 1, kMaxSplits);
  return {Kernel::kSplitK, false, ThinTiles::kRows, ThinTiles::kSharedBytes, ThinTiles::kStages,
          false,           splits};
}

}  // namespace ltx::gemm
