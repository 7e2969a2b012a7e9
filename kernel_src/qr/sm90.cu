// Strips that take a cluster to hold.
#include "host/launch_clusters.cuh"
#include "qr/cluster_team.cuh"
#include "qr/strip_kernel.cuh"

namespace ltx::qr {

Status launch_strips_sm90(const Params& params, const StripLaunch& work, Stream stream) {
  using Sizes = Config<90, Tuning::kLargeSlots>;
  const LaunchShape shape = strip_shape<Sizes>(params, work);
  const int blocks = work.team.blocks;
  return work.job == Job::kFormQ
             ? launch_clusters<form_q_kernel<Sizes, ClusterTeam>>(shape, blocks, stream, params, work)
             : launch_clusters<factor_kernel<Sizes, ClusterTeam>>(shape, blocks, stream, params, work);
}

}  // namespace ltx::qr
