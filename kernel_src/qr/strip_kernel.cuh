// The kernels that hold a whole strip on the chip, while any number of panels stream past it.
#pragma once

#include "host/launch.cuh"
#include "ptx/pdl.cuh"
#include "qr/launchers.h"
#include "qr/panel.cuh"
#include "qr/schedule.h"
#include "qr/update.cuh"

namespace ltx::qr {

// Teams are numbered by strip first, so that those with the longest way to go start first.
template <class Config, class Team>
__global__ __launch_bounds__(kThreads, Config::kMinBlocks) void factor_kernel(const Params p,
                                                                              const StripLaunch work) {
  Team team(work.team.blocks);
  const Stage stage(team.squares(), Config::kSlots);
  const unsigned unit = blockIdx.x / team.blocks();
  const int matrix = unit % p.batch;
  const bool whole = !Config::kCluster && work.job == Job::kFactorAll;
  const Step step{work.step, p.panels()};
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

#pragma unroll 1
  for (int strip = whole ? 0 : step.strip(unit / p.batch); strip < p.a.strips(); ++strip) {
    const int begin = whole ? 0 : step.first_panel(strip), end = whole ? min(strip, step.panels) : step.index;
    const Rows rows(begin + team.rank(), team.blocks(), p.a.rows, Config::kSlots);
    stage.fetch(begin == 0 ? p.a[matrix] : p.packed[matrix], kWidth * strip, rows);
    if (begin < end) {
      Tile<Config::kSlots> tile;
      tile.load(stage, 0, rows.slots);
#pragma unroll 1
      for (int panel = begin; panel < end; ++panel) {
        apply_panel<Config>(p, matrix, panel, true, tile, stage, rows, team);
      }
      tile.store(stage, 0, rows.slots);
    }
    if (strip == end && strip < step.panels) {
      factor_panel<Config::kSlots>(p, matrix, strip, stage, rows, team);
    }
    stage.write(p.packed[matrix], kWidth * strip, rows);
    if (!whole) break;
    __syncthreads();  // the next strip reads this one's V and T
  }
  team.finish();
}

// A strip of the identity takes the panels from last to first. Those right of it leave it as it is.
template <class Config, class Team>
__global__ __launch_bounds__(kThreads, Config::kMinBlocks) void form_q_kernel(const Params p,
                                                                              const StripLaunch work) {
  Team team(work.team.blocks);
  const Stage stage(team.squares(), Config::kSlots);
  const unsigned unit = blockIdx.x / team.blocks();
  // A matrix's strips are neighbours, which share its panels through L2.
  const int matrix = unit / work.teams, strip = work.teams - 1 - unit % work.teams;
  const Rows rows(team.rank(), team.blocks(), p.q.rows, Config::kSlots);

  Tile<Config::kSlots> tile;
  const int diagonal = kWidth * strip + 4 * own_chunk() - own_row();
#pragma unroll
  for (int i = 0; i < 8 * Config::kSlots; ++i) {
    tile.values[i / 4][i % 4] = rows.top(i / 8) + i / 4 % 2 == diagonal + i % 4;
  }
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

#pragma unroll 1
  for (int panel = min(strip, p.panels() - 1); panel >= 0; --panel) {
    apply_panel<Config>(p, matrix, panel, false, tile, stage, rows, team);
  }
  tile.store(stage, 0, rows.slots);
  stage.write(p.q[matrix], kWidth * strip, rows);
  team.finish();
}

template <class Config>
LaunchShape strip_shape(const Params& p, const StripLaunch& work) {
  return {dim3(p.batch * work.teams * work.team.blocks), dim3(kThreads),
          shared_bytes(Config::kSlots, Config::kCluster)};
}

// For teams of one block.
template <int kArch, int kSlots, int... kLarger>
Status launch_strips(const Params& p, const StripLaunch& work, Stream stream) {
  if constexpr (sizeof...(kLarger) > 0) {
    if (work.team.slots > kSlots) return launch_strips<kArch, kLarger...>(p, work, stream);
  }
  using Sizes = Config<kArch, kSlots>;
  const LaunchShape shape = strip_shape<Sizes>(p, work);
  return work.job == Job::kFormQ ? launch<form_q_kernel<Sizes, BlockTeam>>(shape, stream, p, work)
                                 : launch<factor_kernel<Sizes, BlockTeam>>(shape, stream, p, work);
}

}  // namespace ltx::qr
