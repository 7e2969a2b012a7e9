// Attention in fp32 on the CUDA cores: for fp32 inputs, and for bf16 on sm_75.
//
// A warp has a few queries. For the scores a lane is a key; for the output it is every 32nd column.
#include "attention/launchers.h"
#include "attention/softmax.cuh"
#include "attention/tile_scheduler.cuh"
#include "attention/tiles.h"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"

namespace ltx::attention {
namespace {

constexpr int kRows = SimtTiles::kRowsPerWarp;
constexpr int kBlockN = SimtTiles::kBlockN;
constexpr int kBlockM = SimtTiles::kWarps * kRows;
constexpr int kThreads = SimtTiles::kWarps * kWarpSize;
constexpr int kColumnsPerLane = kMaxHeadDim / kWarpSize;
using SharedRow = float[SimtTiles::kRowFloats];

// Rows from `valid` on become zero. Barriers on both sides let tiles take turns in one buffer.
template <class T>
__device__ void load_rows(SharedRow* to, int rows, const T* from, int64_t stride, int valid, int head_dim) {
  __syncthreads();
  const int quads = head_dim / 4;
  for (int item = threadIdx.x; item < rows * quads; item += kThreads) {
    const int row = item / quads, column = item % quads * 4;
    const Floats<4> values = row < valid ? load<T, 4>(from + row * stride + column).floats() : Floats<4>{};
    reinterpret_cast<Packed<float, 4>&>(to[row][column]) = pack<float>(values);
  }
  __syncthreads();
}

template <class T>
__global__ __launch_bounds__(kThreads) void simt_attention(const __grid_constant__ Params p,
                                                           const __grid_constant__ TileScheduler scheduler) {
  extern __shared__ __align__(16) SharedRow simt_memory[];
  SharedRow* const q = simt_memory;
  SharedRow* const keys_or_values = q + kBlockM;
  const int lane = threadIdx.x % kWarpSize;
  const int first_row = threadIdx.x / kWarpSize * kRows;
  const WorkTile work = scheduler.work(blockIdx.x);
  ptx::pdl_wait();

  const SeqlenInfo keys(p, work.sample);
  const Range tiles = keys.n_block_range<kBlockN>(work.queries);
  const auto load_tile = [&](const Heads& from, int tile) {
    load_rows(keys_or_values, kBlockN, head_start<T>(from, work.sample, tile * kBlockN, work.kv_head),
              from.token_stride, keys.length - tile * kBlockN, p.head_dim);
  };
  load_rows(q, kBlockM, head_start<T>(p.q, work.sample, work.queries.begin, work.head), p.q.token_stride,
            work.queries.end - work.queries.begin, p.head_dim);

  float row_max[kRows], row_sum[kRows] = {}, out[kRows][kColumnsPerLane] = {};
#pragma unroll
  for (float& each : row_max) each = -FLT_MAX;

  for (int tile = tiles.begin; tile < tiles.end; ++tile) {
    load_tile(p.k, tile);
    Floats<4> dots[kRows] = {};
    for (int column = 0; column < p.head_dim; column += 4) {
      const Floats<4> key = load<float, 4>(&keys_or_values[lane][column]).floats();
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        dots[row] = fma(load<float, 4>(&q[first_row + row][column]).floats(), key, dots[row]);
    }

    float probs[kRows], rescale[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int query = work.queries.begin + first_row + row, key = tile * kBlockN + lane;
      const Range seen = keys.key_range(query);
      float score = -INFINITY;
      if (query < p.seqlen_q && key >= seen.begin && key < seen.end) {
        const float bias =
            p.mask.data ? MaskRow(p.mask, work.sample, work.head, query).bias(p.mask, key) : 0.0f;
        const float dot = sum(dots[row]);
        score = fmaf(p.softcap == 0.0f ? dot : p.softcap * tanhf(dot / p.softcap), p.scale.usual, bias);
      }
      const float new_max = fmaxf(row_max[row], warp_max(score));
      rescale[row] = exp2f(row_max[row] - new_max);
      probs[row] = exp2f(score - new_max);
      row_sum[row] = fmaf(row_sum[row], rescale[row], probs[row]);
      row_max[row] = new_max;
    }

    load_tile(p.v, tile);
    float weighted[kRows][kColumnsPerLane] = {};  // apart from `out`, which keeps long sums accurate
    for (int key = 0; key < kBlockN; ++key) {
      float prob[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) prob[row] = __shfl_sync(kFullWarp, probs[row], key);
#pragma unroll
      for (int i = 0; i < kColumnsPerLane; ++i) {
        if (i * kWarpSize >= p.head_dim) break;
        const float value = keys_or_values[key][min(lane + i * kWarpSize, p.head_dim - 1)];
#pragma unroll
        for (int row = 0; row < kRows; ++row) weighted[row][i] = fmaf(prob[row], value, weighted[row][i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kRows * kColumnsPerLane; ++i) {
      out[i % kRows][i / kRows] =
          fmaf(out[i % kRows][i / kRows], rescale[i % kRows], weighted[i % kRows][i / kRows]);
    }
  }

#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    const int query = work.queries.begin + first_row + row;
    const float full_sum = warp_sum(row_sum[row]);
    if (query >= p.seqlen_q) continue;
    T* to = static_cast<T*>(p.out) + output_row(p, work.sample, query, work.head) * p.head_dim;
#pragma unroll
    for (int i = 0; i < kColumnsPerLane; ++i) {
      if (lane + i * kWarpSize < p.head_dim)
        to[lane + i * kWarpSize] = static_cast<T>(out[row][i] * inverse_or_zero(full_sum));
    }
    if (lane == 0) write_lse(p, work.sample, work.head, query, ScoreScale(p, true), row_max[row], full_sum);
  }
}

}  // namespace

Status launch_simt(const Params& p, const Plan&, const DeviceFacts& device, Stream stream) {
  const TileScheduler scheduler(p, kBlockM, device);
  const LaunchShape shape{dim3(scheduler.tiles()), dim3(kThreads), SimtTiles::kSharedBytes};
  return dispatch_dtype(p.dtype, [&](auto element) {
    return launch<simt_attention<decltype(element)>>(shape, stream, p, scheduler);
  });
}

}  // namespace ltx::attention
