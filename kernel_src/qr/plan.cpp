#include <algorithm>

#include "qr/tiles.h"

namespace ltx::qr {

Plan make_plan(const Params& p, const DeviceFacts& device) {
  Plan plan;
  plan.arch = device.arch == 90 ? 90 : device.arch >= 80 ? 80 : 75;
  plan.tall_panels = std::clamp(p.a.squares() - max_squares(plan.arch), 0, p.panels());

  const TeamShape team = team_for(std::min(p.a.squares(), max_squares(plan.arch)));
  plan.shared_bytes = shared_bytes(team.slots, team.blocks > 1);
  plan.one_launch = team.blocks == 1 && (p.a.strips() - plan.tall_panels <= Tuning::kOneLaunchStrips ||
                                         p.batch >= Tuning::kOneLaunchMatrices * device.multiprocessors);

  // Only Q needs the T of the last strip.
  plan.triangle_rows = p.q.columns ? p.reflectors() : std::min(p.reflectors(), kWidth * (p.a.strips() - 1));
  plan.triangle_columns = std::min(p.reflectors(), kWidth);

  if (plan.tall_panels > 0) {
    const int blocks = std::max(Tuning::kTallBlocksPerMultiprocessor * device.multiprocessors / p.batch, 1);
    plan.tall_parts = std::min({blocks, p.a.rows / Tuning::kTallRowsPerPart, Tuning::kTallMaxParts});
    // An update is split as far as the scratch goes, which keeps the workspace within twice the input.
    const int64_t squares = std::min<int64_t>(blocks, int64_t{p.a.rows} * p.a.columns / 2 / kSquare);
    plan.scratch_columns = std::max<int>(tall_panel_scratch(plan.tall_parts), squares * kSquare);
  }
  return plan;
}

}  // namespace ltx::qr
