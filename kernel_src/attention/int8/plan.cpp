#include "attention/int8/tiles.h"
#include "host/integer.h"

namespace ltx::attention {
namespace {

constexpr int kSplitBlocks = 4;  // for each SM

}  // namespace

int64_t lay_out(Int8Params& p, const Int8Plan& plan) {
  p.key_tiles = ceil_div(p.seqlen_k, kInt8BlockN);
  p.splits = plan.splits;
  uintptr_t end = reinterpret_cast<uintptr_t>(p.workspace);
  const auto place = [&](auto*& part, int64_t per_head) {
    part = reinterpret_cast<decltype(+part)>(end);
    end += round_up(per_head * p.batch * p.kv_heads * sizeof(*part), kVectorBytes);
  };
  place(p.parts.tiles, int64_t{p.key_tiles} * tile_bytes(p.head_dim, plan.kernel == Kernel::kWgmma));
  place(p.parts.key_scales, p.key_tiles);
  place(p.parts.statistics, kStatistics * p.head_dim);
  place(p.parts.partials, p.splits * kPartials * p.head_dim);
  place(p.parts.key_states, p.mask.data ? p.seqlen_k : 0);
  return (end - reinterpret_cast<uintptr_t>(p.workspace)) / sizeof(float);
}

Int8Plan make_int8_plan(const Params& params, const DeviceFacts& device) {
  Int8Plan plan;
  plan.kernel = device.arch == 90 ? Kernel::kWgmma : Kernel::kMma;
  plan.turing = device.arch < 80;
  plan.shared_bytes = dispatch_int8_head_dim(params.head_dim, [&](auto size) {
    constexpr int D = decltype(size)::value;
    return plan.kernel == Kernel::kWgmma ? Int8WgmmaTiles<D>::kSharedBytes : Int8MmaTiles<D>::kSharedBytes;
  });
  const int64_t filling = kSplitBlocks * device.multiprocessors / (int64_t{params.batch} * params.kv_heads);
  plan.splits = std::clamp<int64_t>(std::min<int64_t>(filling, params.seqlen_k / kInt8BlockN), 1, kMaxSplits);
  Int8Params p{params};
  plan.workspace_floats = lay_out(p, plan);
  return plan;
}

}  // namespace ltx::attention
