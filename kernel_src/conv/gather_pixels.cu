// pad_frames.cu's pass, for results that are not whole frames of the input. Threads walk over the result and
// find each pixel's source, so the stores stay dense; a pixel of the padding is computed a second time.
#include "conv/pixel_block.cuh"
#include "device/activation.cuh"

namespace ltx::conv {
namespace {

// Of the result.
struct Extent {
  Divisor<uint32_t> width;
  uint32_t pixels, frames;
  float inverse_channels;
};

constexpr uint32_t kInBorder = 1u << 31;  // marks a pixel's number

__device__ __forceinline__ uint32_t source_of(uint32_t pixel, const GatherParams& p, const Extent& extent) {
  const Division<uint32_t> place = divide(pixel, extent.width);
  const int last_row = p.height - 1, last_column = p.width - 1;
  const int y = int(place.quotient >> p.zoom) - p.border, x = int(place.remainder >> p.zoom) - p.border;
  const int row = min(abs(y), 2 * last_row - y), column = min(abs(x), 2 * last_column - x);
  return (row * (last_column + 1) + column) | (row == y && column == x ? 0 : kInBorder);
}

template <class T>
constexpr int kBlockThreads = kMaxChannels / kVectorLanes<T>;

// With 64 registers these would spill. A residual doubles a thread's bytes in flight, so fewer threads will
// do.
template <class T, bool kAdds>
constexpr int kResidentBlocks =
    kResidentThreads / kBlockThreads<T> - (sizeof(T) == 2 && (kAdds || std::is_same_v<T, __half>));

// threadIdx.x picks a vector of channels and threadIdx.y a pixel. Threads past either end read the last one.
template <class T, bool kAdds, bool kNormalizes>
__global__ __launch_bounds__(kBlockThreads<T>, (kResidentBlocks<T, kAdds>)) void gather_kernel(
    const __grid_constant__ BlockGrid grid, const __grid_constant__ GatherParams p,
    const __grid_constant__ Extent extent) {
  constexpr int N = kVectorLanes<T>;
  using Vector = Packed<T, N>;
  const auto block = grid.index(blockIdx.x);
  const uint32_t sample = block.outer, out_frame = block.middle;
  const uint32_t channels = p.channels, channel = min(threadIdx.x * N, channels - N);
  const bool has_channels = threadIdx.x * N < channels;
  const uint32_t first_pixel = block.inner * kPixels * blockDim.y + threadIdx.y;
  const auto pixel = [&](int i) { return first_pixel + i * blockDim.y; };

  uint32_t from[kPixels];
  for_each<kPixels>([&](int i) { from[i] = min(pixel(i), extent.pixels - 1); });
  if (p.border | p.zoom) for_each<kPixels>([&](int i) { from[i] = source_of(from[i], p, extent); });

  const auto read = [&](const Pixels& video, uint32_t frame, int i) {
    return load<T, N>(frame_of<T>(video, sample, frame) + channel +
                      (from[i] & ~kInBorder) * video.pixel_stride);
  };
  const auto write_frame = [&](void* video, uint64_t frame, uint32_t depth, const Vector(&vectors)[kPixels]) {
    T* to = static_cast<T*>(video) + (frame * extent.pixels + first_pixel) * depth + threadIdx.x * N;
    for_each<kPixels>([&](int i) {
      ptx::store_global(to + i * blockDim.y * depth, reinterpret_cast<const uint4&>(vectors[i]),
                        threadIdx.x * N < depth && pixel(i) < extent.pixels);
    });
  };
  const auto write = [&](Vector(&vectors)[kPixels]) {
    if (!has_channels) for_each<kPixels>([&](int i) { vectors[i] = Vector{}; });
    write_frame(p.out, sample * extent.frames + out_frame, p.out_channels, vectors);
    const int tail_frame = int(out_frame) - int(extent.frames) + p.tail_frames;
    if (tail_frame >= 0) write_frame(p.tail, sample * p.tail_frames + tail_frame, channels, vectors);
  };
  const int unclamped = int(out_frame) - p.before, frame = min(max(unclamped, 0), int(p.frames) - 1);
  pdl_launch_and_wait();

  Vector x[kPixels], residual[kPixels];
  if (unclamped < 0 && !p.repeats_first) {
    const int past = unclamped + p.history_frames;
    for_each<kPixels>([&](int i) { x[i] = past < 0 ? Vector{} : read(p.history, past, i); });
    return write(x);
  }
  for_each<kPixels>([&](int i) {
    x[i] = read(p.x, frame, i);
    if constexpr (kAdds) residual[i] = read(p.residual, frame, i);
  });
  const auto parameter = [&](const Video& video) {
    return video ? load<T, N>(frame_of<T>(video, sample, 0) + channel) : Vector{};
  };
  const Floats<N> bias = parameter(p.bias).floats();

  Floats<N> values[kPixels];
  for_each<kPixels>([&](int i) {
    values[i] = x[i].floats() + bias;
    if constexpr (kAdds) values[i] = values[i] + residual[i].floats();
  });
  if (p.sum && frame == unclamped) {
    T* to = static_cast<T*>(p.sum) + (sample * p.frames + frame) * p.height * p.width * channels + channel;
    for_each<kPixels>([&](int i) {
      const Vector packed = pack<T>(values[i]);
      ptx::store_global(to + uint64_t{from[i] & ~kInBorder} * channels,
                        reinterpret_cast<const uint4&>(packed),
                        has_channels && pixel(i) < extent.pixels && from[i] < kInBorder);
    });
  }

  if constexpr (kNormalizes) {
    Floats<N> gain = map([](float scale) { return 1.0f + scale; }, parameter(p.scale).floats());
    const Floats<N> shift = parameter(p.shift).floats();
    if (p.weight) gain = gain * parameter(p.weight).floats();

    float squares[kPixels];
    for_each<kPixels>([&](int i) { squares[i] = has_channels ? sum_of_squares(values[i]) : 0.0f; });
    row_sums(squares);
    for_each<kPixels>([&](int i) {
      const float inverse_rms = rsqrtf(fmaf(squares[i], extent.inverse_channels, p.eps));
      values[i] = map(Silu<T>{}, fma(values[i] * inverse_rms, gain, shift));
    });
  }
  for_each<kPixels>([&](int i) { x[i] = pack<T>(values[i]); });
  write(x);
}

}  // namespace

Status gather_pixels(const GatherParams& p, Stream stream) {
  const int64_t pixels = p.out_height() * p.out_width();
  if (p.out_channels > kMaxChannels || pixels > std::numeric_limits<int32_t>::max() / 2) {
    return {"the frames are too large"};
  }
  const dim3 block = pixel_block(p.out_channels, p.dtype);
  const Extent extent{Divisor<uint32_t>(p.out_width()), uint32_t(pixels), uint32_t(p.out_frames()),
                      float(1.0 / p.channels)};

  return dispatch_dtype(p.dtype, [&](auto element) {
    return dispatch_bool(bool(p.residual), [&](auto adds) {
      return dispatch_bool(p.normalized, [&](auto normalizes) {
        return launch_blocks<
            gather_kernel<decltype(element), decltype(adds)::value, decltype(normalizes)::value>>(
            p.samples, p.out_frames(), ceil_div(pixels, kPixels * block.y), block, stream, p, extent);
      });
    });
  });
}

}  // namespace ltx::conv
