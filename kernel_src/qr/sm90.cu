// Strips that take a cluster to hold.
#include "qr/cluster_team.cuh"
#include "qr/strip_kernel.cuh"

namespace ltx::qr {

Status launch_strips_sm90(const Params& params, const StripLaunch& work, Stream stream) {
  using Sizes = Config<90, Tuning::kLargeSlots>;
  LaunchShape shape = strip_shape<Sizes>(params, work);
  shape.cluster_blocks = work.team.blocks;
  return work.job == Job::kFormQ ? launch<form_q_kernel<Sizes, ClusterTeam>>(shape, stream, params, work)
                                 : launch<factor_kernel<Sizes, ClusterTeam>>(shape, stream, params, work);
}

}  // namespace ltx::qr
