// All that lies between two convolutions of a video autoencoder, in one pass.
#include "conv/pixel_block.cuh"
#include "device/activation.cuh"

namespace ltx::conv {
namespace {

// threadIdx.x picks a vector of channels and threadIdx.y a pixel. Threads past either end repeat the last
// one, and write nothing.
template <class T, bool kAdds, bool kNormalizes>
__global__ __launch_bounds__(kMaxThreads, kResidentThreads / kMaxThreads) void pad_kernel(
    const __grid_constant__ BlockGrid grid, const __grid_constant__ PadParams p,
    const float inverse_channels) {
  constexpr int N = kVectorLanes<T>;
  const auto block = grid.index(blockIdx.x);
  const uint32_t sample = block.outer, frame = block.middle;
  const uint32_t channels = p.channels, pixels = p.height * p.width;
  const uint32_t channel = min(threadIdx.x * N, channels - N);
  const bool has_channels = threadIdx.x * N < channels;
  const uint32_t first_pixel = block.inner * kPixels * blockDim.y;
  const uint64_t start = uint64_t{first_pixel} * channels;

  uint32_t at[kPixels];
  bool inside[kPixels];
  for_each<kPixels>([&](int i) {
    const uint32_t pixel = i * blockDim.y + threadIdx.y;
    inside[i] = has_channels && pixel < pixels - first_pixel;
    at[i] = min(pixel, pixels - first_pixel - 1) * channels + channel;
  });
  const T* x_pixels = frame_of<T>(p.x, sample, frame) + start;
  const T* residual_pixels = frame_of<T>(p.residual, sample, frame) + start;
  pdl_launch_and_wait();

  Packed<T, N> x[kPixels], residual[kPixels];
  for_each<kPixels>([&](int i) {
    x[i] = load<T, N>(x_pixels + at[i]);
    if constexpr (kAdds) residual[i] = load<T, N>(residual_pixels + at[i]);
  });
  const auto parameter = [&](const Video& video) {
    return video ? load<T, N>(frame_of<T>(video, sample, 0) + channel) : Packed<T, N>{};
  };
  const Floats<N> bias = parameter(p.bias).floats();

  Floats<N> values[kPixels];
  for_each<kPixels>([&](int i) {
    values[i] = x[i].floats() + bias;
    if constexpr (kAdds) values[i] = values[i] + residual[i].floats();
  });
  const uint64_t frame_size = uint64_t{pixels} * channels;
  const auto write = [&](void* video, uint64_t frame_number) {
    T* to = static_cast<T*>(video) + frame_number * frame_size + start;
    for_each<kPixels>([&](int i) {
      const Packed<T, N> packed = pack<T>(values[i]);
      ptx::store_global(to + at[i], reinterpret_cast<const uint4&>(packed), inside[i]);
    });
  };

  if constexpr (kNormalizes) {
    if (p.sum) write(p.sum, sample * p.frames + frame);
    Floats<N> gain = map([](float scale) { return 1.0f + scale; }, parameter(p.scale).floats());
    const Floats<N> shift = parameter(p.shift).floats();
    if (p.weight) gain = gain * parameter(p.weight).floats();

    float squares[kPixels];
    for_each<kPixels>([&](int i) { squares[i] = has_channels ? sum_of_squares(values[i]) : 0.0f; });
    row_sums(squares);
    for_each<kPixels>([&](int i) {
      const float inverse_rms = rsqrtf(fmaf(squares[i], inverse_channels, p.eps));
      values[i] = map(Silu<T>{}, fma(values[i] * inverse_rms, gain, shift));
    });
  }

  const uint64_t own = sample * (p.before + p.frames + p.after) + p.before + frame;
  const uint64_t last = frame == p.frames - 1 ? own + p.after : own;
#pragma unroll 1
  for (uint64_t to = frame == 0 ? own - p.before : own; to <= last; ++to) write(p.out, to);
}

}  // namespace

Status pad_frames(const PadParams& p, Stream stream) {
  const int64_t pixels = p.height * p.width;
  if (p.channels > kMaxChannels || pixels > std::numeric_limits<int32_t>::max()) {
    return {"the frames are too large"};
  }
  const dim3 block = pixel_block(p.channels, p.dtype);
  const float inverse_channels = 1.0 / p.channels;

  return dispatch_dtype(p.dtype, [&](auto element) {
    return dispatch_bool(bool(p.residual), [&](auto adds) {
      return dispatch_bool(p.normalized, [&](auto normalizes) {
        return launch_blocks<
            pad_kernel<decltype(element), decltype(adds)::value, decltype(normalizes)::value>>(
            p.samples, p.frames, ceil_div(pixels, kPixels * block.y), block, stream, p, inverse_channels);
      });
    });
  });
}

}  // namespace ltx::conv
