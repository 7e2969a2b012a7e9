// The order of the launches.
#include <algorithm>

#include "qr/launchers.h"
#include "qr/schedule.h"

namespace ltx::qr {
namespace {

// Launches nothing more after an error.
class Sequence {
 public:
  Sequence(const Plan& plan, Stream stream) : plan_(plan), stream_(stream) {}

  Status status() const { return status_; }

  void factor(const Params& p) {
    if (plan_.tall_panels == 0) return factor_on_chip(p);
    if (p.a.data != p.packed.data) launch(fill, p.packed, Fill::kCopy, p.a, p.batch);
    for (int panel = 0; panel < plan_.tall_panels; ++panel) {
      launch(factor_tall_panel, p, panel, plan_.tall_parts);
      update_tall(p, p.packed, panel, panel + 1, true);
    }
    if (plan_.tall_panels == p.panels()) return;

    const int done = plan_.tall_panels * kWidth;
    Params rest = p;
    rest.a = rest.packed = p.packed.from(done, done);
    if (p.tau.data) rest.tau = p.tau.from(0, done);
    rest.triangles = p.triangles.from(done, 0);
    factor_on_chip(rest);
  }

  void form_r(const Params& p) { launch(fill, p.r, Fill::kUpperTriangle, p.packed, p.batch); }

  void form_q(const Params& p) {
    if (plan_.tall_panels == 0 && p.panels() > 0) {
      return launch_strips(p, {Job::kFormQ, team_for(p.q.squares()), p.q.strips()});
    }
    launch(fill, p.q, Fill::kIdentity, Matrices{}, p.batch);
    for (int panel = p.panels() - 1; panel >= 0; --panel) update_tall(p, p.q, panel, panel, false);
  }

 private:
  template <class Launcher, class... Args>
  void launch(Launcher* launcher, const Args&... args) {
    if (status_.ok()) status_ = launcher ? launcher(args..., stream_) : Status{kMissingArch};
  }

  void launch_strips(const Params& p, const StripLaunch& work) {
    StripLauncher* in_blocks = plan_.arch >= 80 ? launch_strips_sm80 : launch_strips_sm75;
    if (work.teams > 0) launch(work.team.blocks > 1 ? launch_strips_sm90 : in_blocks, p, work);
  }

  void factor_on_chip(const Params& p) {
    if (plan_.method == Method::kOneLaunch) {
      return launch_strips(p, {Job::kFactorAll, team_for(p.a.squares()), 1});
    }
    for (Step step{0, p.panels()}; step.index <= step.panels; ++step.index) {
      const TeamShape team = team_for(p.a.squares() - step.first_square());
      launch_strips(p, {Job::kFactorStep, team, step.count(p.a.strips()), step.index});
    }
  }

  void update_tall(const Params& p, const Matrices& target, int panel, int first_strip, bool transposed) {
    const int strips = target.strips() - first_strip;
    if (strips <= 0) return;
    const int pieces = ceil_div(target.squares() - panel, Tuning::kMediumSlots);
    const int parts =
        std::clamp(p.scratch.columns / kSquare / strips, 1, std::min(pieces, Tuning::kTallMaxParts));
    launch(plan_.arch >= 80 ? launch_tall_update_sm80 : launch_tall_update_sm75, p,
           TallUpdate{target, panel, first_strip, parts, transposed});
  }

  const Plan& plan_;
  Stream stream_;
  Status status_;
};

}  // namespace

Status factor(const Params& params, const Plan& plan, Stream stream) {
  if (plan.method == Method::kSmall) return factor_small(params, stream);
  // A strip never takes more blocks than it has squares.
  const int64_t strips = int64_t{params.batch} * std::max(params.a.strips(), params.q.strips());
  if (strips > kMaxSide / std::clamp(params.a.squares(), 1, Tuning::kTallMaxParts)) {
    return {"too many matrices for one launch"};
  }
  Sequence sequence(plan, stream);
  if (params.packed.data) sequence.factor(params);
  if (params.r.data) sequence.form_r(params);
  if (params.q.data) sequence.form_q(params);
  return sequence.status();
}

}  // namespace ltx::qr
