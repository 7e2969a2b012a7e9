#include <algorithm>

#include "qr/tiles.h"

namespace ltx::qr {

Plan make_plan(const Params& p, const DeviceFacts& device) {
  Plan plan;
  plan.arch = device.arch == 90 ? 90 : device.arch >= 80 ? 80 : 75;
  if (std::max(p.a.rows, p.a.columns) <= kWidth) return plan;
  plan.tall_panels = std::clamp(p.a.squares() - max_squares(plan.arch), 0, p.panels());

  const TeamShape team = team_for(std::min(p.a.squares(), max_squares(plan.arch)));
  plan.shared_bytes = shared_bytes(team.slots, team.blocks > 1);
  const bool needs_no_more_blocks = p.a.strips() - plan.tall_panels <= Tuning::kOneLaunchStrips ||
                                    p.batch >= Tuning::kOneLaunchMatrices * device.multiprocessors;
  plan.method = team.blocks == 1 && needs_no_more_blocks ? Method::kOneLaunch : Method::kSteps;

  // Only Q needs the T of the last strip.
  plan.triangle_rows = std::clamp(kWidth * (p.a.strips() - (p.q.columns == 0)), 0, p.reflectors());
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
