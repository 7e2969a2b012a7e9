#include "attention/api.h"
#include "attention/tiles.h"
#include "host/integer.h"

namespace ltx::attention {
namespace {

constexpr int kMaxDecodeQueries = 16;
constexpr int kMaxDecodeRows = 32;  // past two tiles of queries, reading the keys again costs too much
constexpr int kMinSplitKeys = 128;

// A tensor map cannot repeat an element, as an expanded tensor does.
bool fits_tensor_map(const Heads& tensor, int batch, int tokens, int heads) {
  return (batch == 1 || tensor.batch_stride > 0) && (tokens == 1 || tensor.token_stride > 0) &&
         (heads == 1 || tensor.head_stride > 0);
}

bool fits_wgmma(const Params& p) {
  return p.head_dim <= 128 && p.softcap == 0.0f && (p.mask.data == nullptr || p.mask.query_stride == 0) &&
         fits_tensor_map(p.q, p.batch, p.seqlen_q, p.heads) &&
         fits_tensor_map(p.k, p.batch, p.seqlen_k, p.kv_heads) &&
         fits_tensor_map(p.v, p.batch, p.seqlen_k, p.kv_heads);
}

// As many as give each SM a block. They depend on the KV cache's capacity, not on its length, so a graph can
// replay.
int decode_splits(const Params& p, int64_t rows, const DeviceFacts& device) {
  const int64_t blocks = int64_t{p.batch} * p.kv_heads * ceil_div(rows, kWarpRows);
  const int64_t keys = p.window > 0 ? std::min(p.seqlen_k, p.window + p.seqlen_q) : p.seqlen_k;
  const int64_t filling =
      std::max(device.multiprocessors / blocks, ceil_div(device.multiprocessors * 9 / 10, blocks));
  const int64_t wanted = std::min(filling, keys / kMinSplitKeys);
  return static_cast<int>(std::clamp<int64_t>(wanted, 1, kMaxSplits));
}

}  // namespace

Plan make_plan(const Params& p, const DeviceFacts& device) {
  Plan plan;
  plan.turing = device.arch < 80;
  // The tensor-core kernels scale after they take the maximum.
  if (!has_tensor_cores(device, p.dtype) || p.seqlen_k == 0 || !(p.scale.usual > 0.0f)) {
    plan.padded_head_dim = kMaxHeadDim;
    plan.shared_bytes = SimtTiles::kSharedBytes;
    return plan;
  }

  plan.padded_head_dim = std::max(64, 1 << ceil_log2(p.head_dim));
  const int64_t rows = int64_t{p.seqlen_q} * (p.heads / p.kv_heads);
  if (p.seqlen_q == 1 || (p.seqlen_q <= kMaxDecodeQueries && rows <= kMaxDecodeRows)) {
    plan.kernel = Kernel::kDecode;
    plan.splits = decode_splits(p, rows, device);
    if (plan.splits > 1) plan.workspace_floats = p.batch * rows * p.kv_heads * plan.splits * (p.head_dim + 2);
  } else if (device.arch == 100 && fits_wgmma(p)) {
    plan.kernel = Kernel::kTcgen05;
  } else {
    plan.kernel = device.arch == 90 && fits_wgmma(p) ? Kernel::kWgmma : Kernel::kMma;
  }
  plan.shared_bytes = dispatch_head_dim(plan.padded_head_dim, [&](auto size) {
    constexpr int D = decltype(size)::value;
    if (plan.kernel == Kernel::kWgmma) return wgmma_shared_bytes<WgmmaTiles<D>>();
    if (plan.kernel == Kernel::kTcgen05) return Tcgen05Tiles<D>::kSharedBytes;
    if (plan.kernel == Kernel::kMma) {
      return changes_scores(p) ? mma_shared_bytes<MaskedMmaTiles<D>>() : mma_shared_bytes<MmaTiles<D>>();
    }
    return plan.turing ? decode_shared_bytes<DecodeTiles<D, true>>()
                       : decode_shared_bytes<DecodeTiles<D, false>>();
  });
  return plan;
}

int64_t fp8_workspace_floats(const Params& p, const Plan& plan) {
  const int64_t parts = int64_t{p.batch} * kAmaxBlocks;
  // The scale comes from all of a sample's values, so every query must see them all.
  const bool hides_keys = p.mask.data || p.kv_lengths || p.window > 0;
  const bool fits =
      plan.kernel == Kernel::kWgmma && p.head_dim % 16 == 0 && !hides_keys && parts <= INT32_MAX;
  return fits ? parts : 0;
}

}  // namespace ltx::attention
