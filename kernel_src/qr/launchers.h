#pragma once

#include "qr/tiles.h"

namespace ltx::qr {

enum class Job {
  kFactorAll,   // a team takes a matrix from its first strip to its last
  kFactorStep,  // see schedule.h
  kFormQ,       // a team takes a strip of Q
};

struct StripLaunch {
  Job job;
  TeamShape team;
  int teams;  // for each matrix
  int step = 0;
};

// One panel, applied to strips of any height. Each strip's rows are split into parts.
struct TallUpdate {
  Matrices target;
  int panel, first_strip, parts;
  bool transposed;  // I - V T^T V^T, as in factoring
};

using StripLauncher = Status(const Params& params, const StripLaunch& work, Stream stream);
using TallLauncher = Status(const Params& params, const TallUpdate& work, Stream stream);

// One for each source. They are weak: a build for a single arch leaves some out. sm_90's is for clusters.
__attribute__((weak)) StripLauncher launch_strips_sm75, launch_strips_sm80, launch_strips_sm90;
__attribute__((weak)) TallLauncher launch_tall_update_sm75, launch_tall_update_sm80;

Status factor_small(const Params& params, Stream stream);

// In place, in `packed`.
Status factor_tall_panel(const Params& params, int panel, int parts, Stream stream);

enum class Fill { kCopy, kUpperTriangle, kIdentity };

Status fill(const Matrices& to, Fill what, const Matrices& from, int batch, Stream stream);

}  // namespace ltx::qr
