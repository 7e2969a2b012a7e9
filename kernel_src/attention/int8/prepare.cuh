// Takes K, and with kValues V, to the tiles that the 8-bit kernels load.
//
// A tile is rows of 128 bytes with the 128-byte swizzle, so loading it is a plain copy. K has a key in each
// row; at head_dim 64, keys j and j + 64 share one. V^T has a channel in each row, and its keys in the order
// in which a thread's scores become the A operand with no shuffle.
#pragma once

#include "attention/int8/tiles.h"
#include "attention/tile_scheduler.cuh"
#include "device/fp8.cuh"
#include "device/int8.cuh"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"

namespace ltx::attention {
// Each arch's source needs kernels of its own, under its own symbols.
namespace {

constexpr int kTileRowBytes = 128;
constexpr int kMaskThreads = 1024, kSumThreads = 256;
constexpr int kQuantizingThreads = 768;  // of an SM, to keep enough loads in flight

// The keys of one KV head. It may only be made after the prior kernel has finished.
struct KeySet {
  const Int8Params& p;
  const int64_t index;  // in batch * kv_heads
  const int sample = static_cast<uint32_t>(index) / p.kv_heads, head = index - sample * p.kv_heads;
  const int length = SeqlenInfo(p, sample).length, last_key = max(length - 1, 0);

  __device__ __forceinline__ uint8_t* states() const { return p.parts.key_states + index * p.seqlen_k; }

  __device__ __forceinline__ uint8_t state(int key) const {
    return key >= length ? 0 : p.mask.data ? states()[key] : kSeen;
  }

  // Past the end it repeats the last key, instead of branching.
  template <class T, int N>
  __device__ __forceinline__ Packed<T, N> read(const Heads& from, int key, int channel) const {
    return load<T, N>(head_start<T>(from, sample, 0, head) + channel +
                      min(key, last_key) * from.token_stride);
  }

  __device__ __forceinline__ float* statistic(Statistic which) const {
    return p.parts.statistics + (index * kStatistics + which) * p.head_dim;
  }

  __device__ __forceinline__ float* partial(int split, int which) const {
    return p.parts.partials + ((index * p.splits + split) * kPartials + which) * p.head_dim;
  }
};

__device__ __forceinline__ KeySet wait_for_keys(const Int8Params& p, int64_t index) {
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  return {p, index};
}

// A block for each KV head, which goes through the masks of its query heads.
__global__ __launch_bounds__(kMaskThreads) void classify_keys(const __grid_constant__ Int8Params p) {
  __shared__ float warp_maxima[kMaskThreads / kWarpSize];
  const KeySet keys = wait_for_keys(p, blockIdx.x);
  const int group = p.heads / p.kv_heads;
  for (int member = 0; member < (p.mask.head_stride ? group : 1); ++member) {
    const MaskRow row(p.mask, keys.sample, keys.head * group + member, 0);
    float best = -INFINITY;
    for (int key = threadIdx.x; key < keys.length; key += kMaskThreads)
      best = fmaxf(best, row.bias(p.mask, key));
    best = warp_max(best);
    __syncthreads();
    if (threadIdx.x % kWarpSize == 0) warp_maxima[threadIdx.x / kWarpSize] = best;
    __syncthreads();
    const float least = fmaxf(warp_max(warp_maxima[threadIdx.x % kWarpSize]) - kHiddenGap * kLog2E, -FLT_MAX);
    for (int key = threadIdx.x; key < keys.length; key += kMaskThreads) {
      const float bias = row.bias(p.mask, key);
      keys.states()[key] =
          (member ? keys.states()[key] : 0) | kSeen * (bias >= least) | kBiased * (bias != 0.0f);
    }
  }
}

__device__ __forceinline__ float combine(int partial, float a, float b) {
  return partial == kValueMin ? fminf(a, b) : partial == kValueMax ? fmaxf(a, b) : a + b;
}

__device__ __forceinline__ float identity(int partial) {
  return partial == kValueMin ? FLT_MAX : partial == kValueMax ? -FLT_MAX : 0.0f;
}

// A block for each split of a KV head.
template <class T, int D, bool kValues>
__global__ __launch_bounds__(kSumThreads) void sum_keys(const __grid_constant__ Int8Params p) {
  constexpr int N = kVectorLanes<T>, kRows = kSumThreads * N / D, kInFlight = 4;
  constexpr int kUsed = kValues ? kPartials : kValueSum;
  __shared__ __align__(16) Floats<N> gathered[kUsed][kRows][D / N];
  const KeySet keys = wait_for_keys(p, blockIdx.x / p.splits);
  const int split = blockIdx.x % p.splits, row = threadIdx.x / (D / N), vector = threadIdx.x % (D / N);
  const int share = ceil_div(keys.length, p.splits), end = min(share * (split + 1), keys.length);

  Floats<N> own[kUsed];
#pragma unroll
  for (int i = 0; i < kUsed * N; ++i) own[i / N][i % N] = identity(i / N);
#pragma unroll 1
  for (int first = share * split + row; first < end; first += kInFlight * kRows) {
    bool is_seen[kInFlight];
    Packed<T, N> k[kInFlight], v[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int key = first + i * kRows;
      is_seen[i] = key < end && keys.state(key) & kSeen;
      k[i] = keys.read<T, N>(p.k, key, vector * N);
      if constexpr (kValues) v[i] = keys.read<T, N>(p.v, key, vector * N);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (!is_seen[i]) continue;
#pragma unroll
      for (int at = 0; at < kUsed * N; ++at) {
        const int partial = at / N;
        const float term = partial == kCount ? 1.0f : (partial == kKeySum ? k[i] : v[i]).floats()[at % N];
        own[partial][at % N] = combine(partial, own[partial][at % N], term);
      }
    }
  }

#pragma unroll
  for (int partial = 0; partial < kUsed; ++partial) gathered[partial][row][vector] = own[partial];
  __syncthreads();
  for (int at = threadIdx.x; at < kUsed * D; at += kSumThreads) {
    const int partial = at / D, channel = at % D;
    float total = identity(partial);
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      total = combine(partial, total, gathered[partial][i][channel / N][channel % N]);
    keys.partial(split, partial)[channel] = total;
  }
}

// A block for each KV head, and a thread for each channel.
template <bool kValues>
__global__ void finish_statistics(const __grid_constant__ Int8Params p) {
  const KeySet keys = wait_for_keys(p, blockIdx.x);
  constexpr int kUsed = kValues ? kPartials : kValueSum;
  float totals[kUsed];
#pragma unroll
  for (int partial = 0; partial < kUsed; ++partial) totals[partial] = identity(partial);
#pragma unroll 8
  for (int split = 0; split < p.splits; ++split) {
#pragma unroll
    for (int partial = 0; partial < kUsed; ++partial) {
      totals[partial] = combine(partial, totals[partial], keys.partial(split, partial)[threadIdx.x]);
    }
  }
  const float count = fmaxf(totals[kCount], 1.0f);
  keys.statistic(kKeyMean)[threadIdx.x] = totals[kKeySum] / count;
  if constexpr (kValues) {
    const float mean = totals[kValueSum] / count;
    keys.statistic(kValueMean)[threadIdx.x] = mean;
    keys.statistic(kValueScale)[threadIdx.x] =
        fp8_scale(fmaxf(totals[kValueMax] - mean, mean - totals[kValueMin]));
  }
}

__device__ __forceinline__ void store_chunk(uint8_t* tile, int row, int chunk, const uint32_t* words) {
  ptx::store_global(tile + row * kTileRowBytes + (chunk ^ row % 8) * kVectorBytes,
                    {words[0], words[1], words[2], words[3]});
}

// A thread has 16 channels of four keys. Returns the tile's entry in key_scales.
template <class T, int D>
__device__ __forceinline__ float quantize_keys(const KeySet& keys, int first_key, uint8_t* tile) {
  constexpr int N = kVectorBytes, kChunks = D / N, kOwn = 4, kStep = kInt8BlockN / kOwn;
  const int chunk = threadIdx.x % kChunks, own_key = threadIdx.x / kChunks;
  const Floats<N> mean = load<float, N>(keys.statistic(kKeyMean) + chunk * N).floats();
  uint8_t states[kOwn];
  Packed<T, N> loaded[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int key = first_key + own_key + i * kStep;
    states[i] = keys.state(key);
    loaded[i] = keys.read<T, N>(keys.p.k, key, chunk * N);
  }
  const auto centered = [&](int i) {
    return map([&](float value, float own_mean) { return states[i] & kSeen ? value - own_mean : 0.0f; },
               loaded[i].floats(), mean);
  };

  float found[2] = {nan_to_infinity(0.0f * sum(mean)), 0.0f};  // the largest magnitude, and any bias
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    found[0] = fmaxf(found[0], amax(centered(i)));
    if (states[i] & kBiased) found[1] = 1.0f;
  }
  row_reduce<0, Max>(found);
  const float scale = int8_scale(found[0]), inverse = 1.0f / scale;

#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    constexpr int kRows = kInt8BlockN * D / kTileRowBytes;
    const int key = own_key + i * kStep;
    const Floats<N> values = centered(i);
    uint32_t words[4];
#pragma unroll
    for (int word = 0; word < 4; ++word) words[word] = pack_four_int8(values.values + 4 * word, inverse);
    store_chunk(tile, key % kRows, key / kRows * kChunks + chunk, words);
  }
  return found[1] > 0.0f ? -scale : scale;
}

// A thread has two channels of 32 keys, and so writes whole sectors.
template <class T, int D>
__device__ __forceinline__ void quantize_values(const KeySet& keys, int first_key, uint8_t* tile) {
  constexpr int kOwn = kWarpSize;
  const int channel = threadIdx.x % (D / 2) * 2, own_key = threadIdx.x / (D / 2) * kOwn;
  const uint32_t seen =
      __ballot_sync(kFullWarp, keys.state(first_key + own_key + threadIdx.x % kOwn) & kSeen);
  Packed<T, 2> loaded[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) loaded[i] = keys.read<T, 2>(keys.p.v, first_key + own_key + i, channel);

#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const float mean = keys.statistic(kValueMean)[channel + side];
    const float inverse = 1.0f / keys.statistic(kValueScale)[channel + side];
    uint32_t words[kOwn / 4];
#pragma unroll
    for (int word = 0; word < kOwn / 4; ++word) {
      float four[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = word / 4 * 16 + word % 4 * 2 + i / 2 * 8 + i % 2;
        four[i] = seen >> key & 1 ? (loaded[key].floats()[side] - mean) * inverse : 0.0f;
      }
      words[word] = pack_four_fp8(four);
    }
    store_chunk(tile, channel + side, own_key / kVectorBytes, words);
    store_chunk(tile, channel + side, own_key / kVectorBytes + 1, words + 4);
  }
}

// A block for each tile of K, and for each of V. The KV heads are neighbours, since they share DRAM pages.
template <class T, int D, bool kValues>
__global__ __launch_bounds__(2 * D, kQuantizingThreads /
                                        (2 * D)) void quantize_tiles(const __grid_constant__ Int8Params p) {
  const uint32_t heads = p.batch * p.kv_heads;
  const KeySet keys = wait_for_keys(p, blockIdx.x % heads);
  const int tile = blockIdx.x / heads, first_key = tile * kInt8BlockN;
  if (first_key >= max(keys.length, 1)) return;
  const int64_t at = keys.index * p.key_tiles + tile;
  uint8_t* bytes = p.parts.tiles + at * tile_bytes(D, kValues);
  if constexpr (kValues) {
    if (blockIdx.y == 1) return quantize_values<T, D>(keys, first_key, bytes + tile_bytes(D, false));
  }
  const float scale = quantize_keys<T, D>(keys, first_key, bytes);
  if (threadIdx.x == 0) p.parts.key_scales[at] = scale;
}

template <class T, int D, bool kValues>
Status prepare_tiles(const Int8Params& p, Stream stream) {
  const unsigned heads = p.batch * p.kv_heads;
  Status status;
  if (p.mask.data) status = launch<classify_keys>({dim3(heads), dim3(kMaskThreads)}, stream, p);
  if (status.ok())
    status = launch<sum_keys<T, D, kValues>>({dim3(heads * p.splits), dim3(kSumThreads)}, stream, p);
  if (status.ok()) status = launch<finish_statistics<kValues>>({dim3(heads), dim3(D)}, stream, p);
  return status.ok() ? launch<quantize_tiles<T, D, kValues>>(
                           {dim3(heads * p.key_tiles, 1 + kValues), dim3(2 * D)}, stream, p)
                     : status;
}

}  // namespace
}  // namespace ltx::attention
