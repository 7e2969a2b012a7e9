// An upsampler's shuffle, with its bias and residual, as a transposition in registers.
#include "conv/video.cuh"

namespace ltx::conv {
namespace {

constexpr int kCorners = 8;  // of a 2 x 2 x 2 block

struct Divisors {
  Divisor<uint32_t> vectors, width, residual_channels;
};

// A thread reads eight neighbouring vectors, which hold one vector of the result for each corner.
template <class T>
__global__ __launch_bounds__(kThreads) void depth_to_space_kernel(
    const __grid_constant__ BlockGrid grid, const __grid_constant__ DepthToSpaceParams p,
    const __grid_constant__ Divisors by) {
  constexpr int N = kVectorLanes<T>;
  const auto block = grid.index(blockIdx.x);
  const uint32_t sample = block.outer, frame = block.middle;
  const Division<uint32_t> item = divide(block.inner * kThreads + threadIdx.x, by.vectors);
  const uint64_t pixel = item.quotient;
  const uint32_t first_channel = item.remainder * kCorners * N;
  pdl_launch_and_wait();
  if (pixel >= p.height * p.width) return;

  Floats<N> sums[kCorners];
  const T* x = frame_of<T>(p.x, sample, frame) + pixel * p.channels + first_channel;
  for_each<kCorners>([&](int v) { sums[v] = load<T, N>(x + v * N).floats(); });
  if (p.residual) {
    const T* residual = frame_of<T>(p.residual, sample, frame) + pixel * p.residual_channels;
    for_each<kCorners>([&](int v) {
      const uint32_t channel = divide(first_channel + v * N, by.residual_channels).remainder;
      sums[v] = sums[v] + load<T, N>(residual + channel).floats();
    });
  }
  if (p.bias) {
    const T* bias = frame_of<T>(p.bias, 0, 0) + first_channel;
    for_each<kCorners>([&](int v) { sums[v] = sums[v] + load<T, N>(bias + v * N).floats(); });
  }

  const Division<uint32_t> place = divide(item.quotient, by.width);
  const int64_t pixel_stride = p.channels / kCorners;
  const int64_t row_stride = 2 * p.width * pixel_stride, frame_stride = 2 * p.height * row_stride;
  const int64_t origin = (sample * (2 * p.frames - 1) + 2 * int64_t{frame} - 1) * frame_stride +
                         2 * (place.quotient * row_stride + place.remainder * pixel_stride) +
                         item.remainder * N;
  for_each<kCorners>([&](int corner) {
    if (frame == 0 && corner < kCorners / 2) return;
    Floats<N> gathered;
    for_each<N>([&](int i) { gathered[i] = sums[(i * kCorners + corner) / N][(i * kCorners + corner) % N]; });
    const int64_t offset =
        corner / 4 * frame_stride + corner / 2 % 2 * row_stride + corner % 2 * pixel_stride;
    store(static_cast<T*>(p.out) + origin + offset, pack<T>(gathered));
  });
}

}  // namespace

Status depth_to_space(const DepthToSpaceParams& p, Stream stream) {
  const int64_t vectors = p.channels / kCorners / vector_lanes(p.dtype);
  const int64_t items = p.height * p.width * vectors;
  if (std::max(items + kThreads, p.channels) > std::numeric_limits<int32_t>::max()) {
    return {"the frames are too large"};
  }
  const Divisors by{Divisor<uint32_t>(vectors), Divisor<uint32_t>(p.width),
                    Divisor<uint32_t>(p.residual_channels)};
  return dispatch_dtype(p.dtype, [&](auto element) {
    return launch_blocks<depth_to_space_kernel<decltype(element)>>(
        p.samples, p.frames, ceil_div(items, kThreads), dim3(kThreads), stream, p, by);
  });
}

}  // namespace ltx::conv
