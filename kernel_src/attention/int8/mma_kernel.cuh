// Attention with mma.sync: Q K^T in INT8, and P V in 16 bits. A tile's values load under its scores, and the
// next keys under its softmax.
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
};

template <class T, class Tiles>
__global__ __launch_bounds__(Tiles::kWarps* kWarpSize) void int8_mma_attention(
    const __grid_constant__ Int8Params p, const __grid_constant__ TileScheduler scheduler) {
  constexpr int D = Tiles::kHeadDim, M = Tiles::kRowTiles, kBlockN = Tiles::kBlockN;
  constexpr int kThreads = Tiles::kWarps * kWarpSize, kSteps = D / 32;
  using KeyTile = SharedTile<kBlockN * D / kTileRowBytes, kTileRowBytes / 2>;
  using Queries = uint4[M][kSteps][kThreads];  // each thread's own operands
  Queries& queries = *dynamic_shared<Queries>();
  const KeyTile k{static_cast<uint32_t>(ptx::shared_address(queries) + sizeof(Queries))};
  const SharedTile<kBlockN, D> v{k.start + k.kBytes};
  static_assert(sizeof(Queries) + k.kBytes + v.kBytes == Tiles::kSharedBytes);

  const WorkTile work = scheduler.work(blockIdx.x);
  const int first_query = work.queries.begin + threadIdx.x / kWarpSize * M * kWarpRows;
  ptx::pdl_wait();

  const SeqlenInfo keys(p, work.sample);
  const int tiles = keys.n_block_range<kBlockN>(work.queries).end;
  const int whole_tiles = max(keys.key_range(first_query).end, 0) / kBlockN;
  const auto first_tile = [&] { return kv_head_index(p, work) * p.key_tiles; };
  const auto load_keys = [&](int tile) {
    const uint8_t* from = p.parts.tiles + first_tile() * tile_bytes(D, false) + int64_t{tile} * k.kBytes;
#pragma unroll
    for (int first = 0; first < k.kBytes; first += kThreads * kVectorBytes) {
      const int at = first + threadIdx.x * kVectorBytes;
      ptx::cp_async(k.start + at, from + at, true);
    }
    ptx::cp_async_commit();
  };
  load_keys(0);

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
  const uint32_t own_keys = k.address(lane % 8 + lane / 16 * 8, lane / 8 % 2);
  OffsetSoftmax<T> softmax[M];
  float out[M][D / 2] = {};

#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    ptx::cp_async_wait<0>();
    __syncthreads();
    v.template load<kThreads>(head_start<T>(p.v, work.sample, tile * kBlockN, work.kv_head), p.v.token_stride,
                              keys.length - tile * kBlockN, D);
    ptx::cp_async_commit();
    const float key_scale = p.parts.key_scales[first_tile() + tile * kBlockN / kInt8BlockN];

    // They start from kIntegerMagic, and so end as floats.
    uint32_t sums[M][kBlockN / 2];
#pragma unroll
    for (int i = 0; i < M * kBlockN / 2; ++i) sums[i % M][i / M] = __float_as_uint(kIntegerMagic);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint4 a[M];
#pragma unroll
      for (int m = 0; m < M; ++m) a[m] = queries[m][step][threadIdx.x];
#pragma unroll
      for (int block = 0; block < kBlockN / 16; ++block) {
        constexpr int kRowBlocks = k.kBytes / kTileRowBytes / 16;
        uint32_t b[4];
        ptx::ldmatrix(b, k.in_block(own_keys, block % kRowBlocks, block / kRowBlocks * kSteps + step));
#pragma unroll
        for (int i = 0; i < 2 * M; ++i)
          ptx::mma<int8_t>(&sums[i / 2][8 * block + i % 2 * 4], &a[i / 2].x, b + i % 2 * 2);
      }
    }
    ptx::cp_async_wait<0>();
    __syncthreads();
    if (tile + 1 < tiles) load_keys(tile + 1);

    float scores[M][kBlockN / 2], origin = kIntegerMagic;
    RowFactors factors[M];
#pragma unroll
    for (int m = 0; m < M; ++m) factors[m] = factors_of(m, key_scale);
#pragma unroll
    for (int i = 0; i < M * kBlockN / 2; ++i) scores[i % M][i / M] = __uint_as_float(sums[i % M][i / M]);
    if (tile >= whole_tiles || !(key_scale > 0.0f)) {
#pragma unroll
      for (int m = 0; m < M; ++m) {
#pragma unroll
        for (float& score : scores[m]) score -= kIntegerMagic;
        factors[m].apply(scores[m]);
        mask_scores(scores[m], p, work, keys, first_query + m * kWarpRows, tile * kBlockN);
        factors[m] = {{1.0f, 1.0f}};
      }
      origin = 0.0f;
    }
    uint32_t probs[M][kBlockN / 4];
#pragma unroll
    for (int m = 0; m < M; ++m) softmax[m].step(scores[m], origin, factors[m], probs[m]).apply(out[m]);
    warp_gemm_nn<T>(out, probs, v);
  }

#pragma unroll
  for (int m = 0; m < M; ++m) {
    nan_unless_finite(softmax[m].finalize(), factors_of(m, p.parts.key_scales[first_tile()])).apply(out[m]);
    store_rows<T>(p, work, first_query + m * kWarpRows, out[m]);
  }
}

template <class T>
Status launch_int8_mma(const Int8Params& p, const DeviceFacts& device, Stream stream) {
  return dispatch_int8_head_dim(p.head_dim, [&](auto size) {
    using Tiles = Int8MmaTiles<decltype(size)::value>;
    if (const Status status = prepare_tiles<T, Tiles::kHeadDim, false>(p, stream); !status.ok())
      return status;
    const TileScheduler scheduler(p, Tiles::kBlockM, device);
    const LaunchShape shape{dim3(scheduler.tiles()), dim3(Tiles::kWarps * kWarpSize), Tiles::kSharedBytes};
    return launch<int8_mma_attention<T, Tiles>>(shape, stream, p, scheduler);
  });
}

}  // namespace
}  // namespace ltx::attention
