// cuDNN wants a filter's channels last too. Weights are never cached, so this runs before every convolution.
#include "conv/video.cuh"

namespace ltx::conv {
namespace {

constexpr int kStrip = kWarpSize;  // vectors of channels that a block takes, with all their taps

// Bits is an integer of the element's size.
template <class Bits>
__global__ __launch_bounds__(kThreads) void transpose_kernel(const __grid_constant__ BlockGrid grid,
                                                             const __grid_constant__ FilterParams p) {
  constexpr int N = kVectorLanes<Bits>;
  __shared__ uint4 strip[kStrip * kMaxTaps];

  const auto block = grid.index(blockIdx.x);
  const int64_t filter = block.middle, vectors = p.channels / N, first = block.inner * kStrip;
  const int taps = p.taps, count = min(int64_t{kStrip}, vectors - first);
  const uint4* from = static_cast<const uint4*>(p.weight) + (filter * vectors + first) * taps;
  pdl_launch_and_wait();

  constexpr int kLoads = ceil_div(kStrip * kMaxTaps, kThreads);
  uint4 loaded[kLoads];
  for_each<kLoads>([&](int i) { loaded[i] = from[min(i * kThreads + int(threadIdx.x), count * taps - 1)]; });
  for_each<kLoads>([&](int i) {
    if (i * kThreads + threadIdx.x < count * taps) strip[i * kThreads + threadIdx.x] = loaded[i];
  });
  __syncthreads();

  const int vector = threadIdx.x % kStrip;
  if (vector >= count) return;
  const Bits* elements = reinterpret_cast<const Bits*>(strip) + vector * N * taps;
  uint4* to = static_cast<uint4*>(p.out) + filter * taps * vectors + first + vector;
  for (int tap = threadIdx.x / kStrip; tap < taps; tap += kThreads / kStrip) {
    uint32_t words[4] = {};
    for_each<N>([&](int i) {
      words[i * 4 / N] |= uint32_t{elements[i * taps + tap]} << (8 * i * sizeof(Bits) % 32);
    });
    ptx::store_global(to + tap * vectors, {words[0], words[1], words[2], words[3]});
  }
}

}  // namespace

Status transpose_filters(const FilterParams& p, Stream stream) {
  if (p.taps > kMaxTaps) return {"the filters have too many taps"};
  const auto run = [&](auto bits) {
    const int64_t strips = ceil_div(p.channels, kStrip * vector_lanes(p.dtype));
    return launch_blocks<transpose_kernel<decltype(bits)>>(1, p.filters, strips, dim3(kThreads), stream, p);
  };
  return size_of(p.dtype) == 2 ? run(uint16_t{}) : run(uint32_t{});
}

}  // namespace ltx::conv
