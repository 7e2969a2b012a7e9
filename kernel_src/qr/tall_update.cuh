// Applies a panel to strips too tall for the chip, in two passes over them: V^T C, then the subtraction.
// Where several blocks share a strip, each pass is a launch, and their sums meet in the scratch.
#pragma once

#include "host/launch.cuh"
#include "ptx/pdl.cuh"
#include "qr/launchers.h"
#include "qr/update.cuh"

namespace ltx::qr {

enum class Passes { kFirst, kSecond, kBoth };

template <class Config>
__global__ __launch_bounds__(kThreads, 2) void tall_update_kernel(const Params p, const TallUpdate work,
                                                                  const Passes passes) {
  BlockTeam team;
  const Stage stage(team.squares(), Config::kSlots);
  const int strips = work.target.strips() - work.first_strip;
  const int nth = blockIdx.x % strips, part = blockIdx.x / strips % work.parts;
  const int matrix = blockIdx.x / strips / work.parts, column = kWidth * (work.first_strip + nth);
  const Matrices target = work.target[matrix];
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  const auto for_each_piece = [&](auto body) {
#pragma unroll 1
    for (int square = work.panel + part * Config::kSlots; square < target.squares();
         square += work.parts * Config::kSlots) {
      const Rows rows(square, 1, target.rows, Config::kSlots);
      Tile<Config::kSlots> tile;
      stage.fetch(target, column, rows);
      tile.load(stage, 0, rows.slots);
      body(tile, Reflectors<Config>(p.packed[matrix], work.panel, stage, rows), rows);
    }
  };

  if (passes != Passes::kFirst) prefetch_triangle(p.triangles[matrix], work.panel, work.transposed);
  Share share;
  if (passes == Passes::kSecond) {
    share = Share::sum_of(p.scratch[matrix].at(0, nth * work.parts * kSquare), work.parts);
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  } else {
    float acc[8][4] = {};
    for_each_piece([&](auto& tile, const auto& v, const Rows&) { v.project(acc, tile); });
    share = team.sum_warps(acc);
  }
  if (passes == Passes::kFirst) {
    return share.store(p.scratch[matrix].at(0, (nth * work.parts + part) * kSquare));
  }

  make_weights(team.sum_blocks(share));
  for_each_piece([&](auto& tile, const auto& v, const Rows& rows) {
    v.subtract_from(tile);
    tile.store(stage, 0, rows.slots);
    stage.write(target, column, rows);
  });
}

template <int kArch>
Status launch_tall_update(const Params& p, const TallUpdate& work, Stream stream) {
  using Sizes = Config<kArch, Tuning::kMediumSlots>;
  const int strips = work.target.strips() - work.first_strip;
  const LaunchShape shape{dim3(p.batch * strips * work.parts), dim3(kThreads),
                          shared_bytes(Sizes::kSlots, false)};
  const auto run = [&](Passes passes) {
    return launch<tall_update_kernel<Sizes>>(shape, stream, p, work, passes);
  };
  if (work.parts == 1) return run(Passes::kBoth);
  Status status = run(Passes::kFirst);
  return status.ok() ? run(Passes::kSecond) : status;
}

}  // namespace ltx::qr
