// Attention with mma.sync: Q K^T in INT8, and P V in 16 bits. The next tile loads under this one's steps.
#pragma once

#include "attention/int8/prepare.cuh"
#include "attention/int8/query_rows.cuh"
#include "device/dynamic_shared.cuh"
#include "device/shared_tile.cuh"

namespace ltx::attention {
// Each arch's source needs kernels of its own, under its own symbols.
namespace {

// The online softmax of scores that are (value - origin) * factor in base 2. It takes a tile's largest value
// from the others first, which is exact however large the origin or the factor.
template <class T>
struct OffsetSoftmax : Softmax<T> {
  template <int N>
  __device__ __forceinline__ RowFactors step(const float (&values)[N], float origin, RowFactors factors,
                                             uint32_t (&probs)[N / 2]) {
    float tops[2] = {-FLT_MAX, -FLT_MAX}, levels[2];
#pragma unroll
    for (int i = 0; i < N; ++i) tops[row_of(i)] = fmaxf(tops[row_of(i)], values[i]);
    RowFactors rescale;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      tops[row] = warp_max(tops[row], 4);
      const float tile_max = __fmul_rn(tops[row] - origin, factors.rows[row]);
      const float new_max = fmaxf(this->row_max[row], tile_max);
      rescale.rows[row] = ptx::exp2(this->row_max[row] - new_max);
      levels[row] = tile_max - new_max;
      this->row_max[row] = new_max;
      this->row_sum[row] *= rescale.rows[row];
    }
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const int row = row_of(i);
      const auto weight = [&](float value) {
        return ptx::exp2(fmaf(value - tops[row], factors.rows[row], levels[row]));
      };
      const float first = weight(values[i]), second = weight(values[i + 1]);
      this->row_sum[row] += first + second;
      probs[i / 2] = pack_pair<T>(first, second);
    }
    return rescale;
  }

  // As Softmax's, for integers plus kIntegerMagic. That goes into the FMA's addend, whose rounding is worth
  // up to one integer.
  template <int N>
  __device__ __forceinline__ bool try_lazy_step(const float (&values)[N], RowFactors factors,
                                                uint32_t (&probs)[N / 2]) {
    constexpr float kMaxFactor = 0x1p-8f;
    Softmax<T> shifted;
#pragma unroll
    for (int row = 0; row < 2; ++row)
      shifted.row_max[row] = fmaf(kIntegerMagic, factors.rows[row], this->row_max[row]);
    const float2 sums = shifted.exponentiate(values, factors, probs);
    const bool is_fine = fmaxf(factors.rows[0], factors.rows[1]) < kMaxFactor;
    if (!__all_sync(kFullWarp, is_fine & (sums.x + sums.y <= this->kSumLimit))) return false;
    this->row_sum[0] += sums.x;
    this->row_sum[1] += sums.y;
    return true;
  }
};

template <class T, class Tiles>
__global__ __launch_bounds__(Tiles::kWarps* kWarpSize) void int8_mma_attention(
    const __grid_constant__ Int8Params p, const __grid_constant__ TileScheduler scheduler) {
  constexpr int D = Tiles::kHeadDim, M = Tiles::kRowTiles, kBlockN = Tiles::kBlockN, kStepN = Tiles::kStepN;
  constexpr int kThreads = Tiles::kWarps * kWarpSize, kSteps = D / 32, kKeyRows = kBlockN * D / kTileRowBytes;
  using KeyTile = SharedTile<kKeyRows, kTileRowBytes / 2>;
  using ValueTile = SharedTile<kBlockN, D>;
  using Queries = uint4[M][kSteps][kThreads];  // each thread's own operands
  constexpr int kStageBytes = KeyTile::kBytes + ValueTile::kBytes;
  static_assert(sizeof(Queries) + 2 * kStageBytes == Tiles::kSharedBytes);
  Queries& queries = *dynamic_shared<Queries>();
  const auto stage_of = [&](int tile) -> uint32_t {
    return ptx::shared_address(queries) + sizeof(Queries) + tile % 2 * kStageBytes;
  };

  const WorkTile work = scheduler.work(blockIdx.x);
  const int first_query = work.queries.begin + threadIdx.x / kWarpSize * M * kWarpRows;
  ptx::pdl_wait();

  const SeqlenInfo keys(p, work.sample);
  const int tiles = keys.n_block_range<kBlockN>(work.queries).end;
  const int whole_tiles = max(keys.key_range(first_query).end, 0) / kBlockN;
  const auto first_tile = [&] { return kv_head_index(p, work) * p.key_tiles; };
  const auto load = [&](int tile) {
    const uint8_t* from =
        p.parts.tiles + first_tile() * tile_bytes(D, false) + int64_t{tile} * KeyTile::kBytes;
#pragma unroll
    for (int first = 0; first < KeyTile::kBytes; first += kThreads * kVectorBytes) {
      const int at = first + threadIdx.x * kVectorBytes;
      ptx::cp_async(stage_of(tile) + at, from + at, true);
    }
    ValueTile{stage_of(tile) + KeyTile::kBytes}.template load<kThreads>(
        head_start<T>(p.v, work.sample, tile * kBlockN, work.kv_head), p.v.token_stride,
        keys.length - tile * kBlockN, D);
    ptx::cp_async_commit();
  };
  load(0);

  RowFactors query_scales[M];
#pragma unroll
  for (int m = 0; m < M; ++m) {
    uint32_t own[kSteps][4];
    query_scales[m] = quantize_queries<T, D>(p, work, first_query + m * kWarpRows, own);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      queries[m][step][threadIdx.x] = {own[step][0], own[step][1], own[step][2], own[step][3]};
    }
  }
  const auto factors_of = [&](int m, float key_scale) {
    return RowFactors{
        {query_scales[m].rows[0] * fabsf(key_scale), query_scales[m].rows[1] * fabsf(key_scale)}};
  };
  const int lane = threadIdx.x % kWarpSize;
  OffsetSoftmax<T> softmax[M];
  float out[M][D / 2] = {};

#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    const float key_scale = p.parts.key_scales[first_tile() + tile * kBlockN / kInt8BlockN];
    ptx::cp_async_wait<0>();
    __syncthreads();
    if (tile + 1 < tiles) load(tile + 1);

#pragma unroll 1
    for (int first = 0; first < kBlockN; first += kStepN) {
      const uint32_t own_keys = KeyTile{stage_of(tile)}.address(first % kKeyRows + lane % 8 + lane / 16 * 8,
                                                                first / kKeyRows * 2 * kSteps + lane / 8 % 2);
      // They start from kIntegerMagic, and so end as floats.
      uint32_t sums[M][kStepN / 2];
#pragma unroll
      for (int i = 0; i < M * kStepN / 2; ++i) sums[i % M][i / M] = __float_as_uint(kIntegerMagic);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint4 a[M];
#pragma unroll
        for (int m = 0; m < M; ++m) a[m] = queries[m][step][threadIdx.x];
#pragma unroll
        for (int block = 0; block < kStepN / 16; ++block) {
          uint32_t b[4];
          ptx::ldmatrix(b, KeyTile::in_block(own_keys, block, step));
#pragma unroll
          for (int i = 0; i < 2 * M; ++i)
            ptx::mma<int8_t>(&sums[i / 2][8 * block + i % 2 * 4], &a[i / 2].x, b + i % 2 * 2);
        }
      }

      const bool is_whole = tile < whole_tiles && key_scale > 0.0f;
      uint32_t probs[M][kStepN / 4];
#pragma unroll
      for (int m = 0; m < M; ++m) {
        float scores[kStepN / 2], origin = kIntegerMagic;
        RowFactors factors = factors_of(m, key_scale);
#pragma unroll
        for (int i = 0; i < kStepN / 2; ++i) scores[i] = __uint_as_float(sums[m][i]);
        if (is_whole && softmax[m].try_lazy_step(scores, factors, probs[m])) continue;
        if (!is_whole) {
#pragma unroll
          for (float& score : scores) score -= kIntegerMagic;
          factors.apply(scores);
          mask_scores(scores, p, work, keys, first_query + m * kWarpRows, tile * kBlockN + first);
          factors = {{1.0f, 1.0f}}, origin = 0.0f;
        }
        softmax[m].step(scores, origin, factors, probs[m]).apply(out[m]);
      }
      warp_gemm_nn<T>(out, probs, SharedTile<kStepN, D>{stage_of(tile) + KeyTile::kBytes + first * 2 * D});
    }
  }

#pragma unroll
  for (int m = 0; m < M; ++m) {
    nan_unless_finite(softmax[m].finalize(), factors_of(m, p.parts.key_scales[first_tile()])).apply(out[m]);
    store_rows<T>(p, work, first_query + m * kWarpRows, out[m]);
  }
}

template <class T, class Tiles>
Status launch_int8_mma(const Int8Params& p, const DeviceFacts& device, Stream stream) {
  if (const Status status = prepare_tiles<T, Tiles::kHeadDim, false>(p, stream); !status.ok()) return status;
  const TileScheduler scheduler(p, Tiles::kWarps * Tiles::kRowTiles * kWarpRows, device);
  const LaunchShape shape{dim3(scheduler.tiles()), dim3(Tiles::kWarps * kWarpSize), Tiles::kSharedBytes};
  return launch<int8_mma_attention<T, Tiles>>(shape, stream, p, scheduler);
}

template <class T>
Status launch_int8_mma(const Int8Params& p, const DeviceFacts& device, Stream stream) {
  return dispatch_int8_head_dim(p.head_dim, [&](auto size) {
    return launch_int8_mma<T, Int8MmaTiles<decltype(size)::value>>(p, device, stream);
  });
}

}  // namespace
}  // namespace ltx::attention
