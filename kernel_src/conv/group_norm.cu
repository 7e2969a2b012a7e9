// GroupNorm and SiLU in three launches: the moments of short runs, their merge into a line for each channel,
// and that line. A batch has too few groups to fill a GPU with a block each.
#include "conv/video.cuh"
#include "device/activation.cuh"

namespace ltx::conv {
namespace {

constexpr int kLoads = 4;  // of a thread
constexpr int kWarps = kThreads / kWarpSize;

// The squares are of distances from the mean, so a large mean costs no precision.
struct alignas(8) Moments {
  float mean, squares;
};

// out = (x - center) * gain + bias
struct alignas(16) Line {
  float center, gain, bias;
};

// A warp takes one run of a channel's pixels.
constexpr int run_length(int lanes) {
  return kWarpSize * kLoads * lanes;
}

struct Runs {
  int lanes;  // elements of one access
  int64_t per_channel, count;

  explicit Runs(const GroupNormParams& p) {
    const bool aligned =
        p.pixels % vector_lanes(p.dtype) == 0 && reinterpret_cast<uintptr_t>(p.x) % kVectorBytes == 0;
    lanes = aligned ? vector_lanes(p.dtype) : 1;
    per_channel = ceil_div(p.pixels, run_length(lanes));
    count = p.samples * p.channels * per_channel;
  }
};

struct Scratch {
  Line* lines;
  Moments* moments;
  Divisor<uint32_t> runs_per_channel;
  uint32_t runs;
};

// A thread's share of its warp's run. Loads past the end repeat the last vector.
template <class T, int N>
struct Run {
  uint32_t number, channel;  // the channel counts through the whole batch
  int64_t start;
  int length;

  __device__ __forceinline__ Run(const GroupNormParams& p, const Scratch& scratch) {
    constexpr int kLength = run_length(N);
    number = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
    const Division<uint32_t> place = divide(number, scratch.runs_per_channel);
    const int64_t first = int64_t{place.remainder} * kLength;
    channel = place.quotient;
    start = channel * p.pixels + first;
    length = min(int64_t{kLength}, p.pixels - first);
  }

  __device__ __forceinline__ int at(int i) const { return (i * kWarpSize + threadIdx.x % kWarpSize) * N; }
  __device__ __forceinline__ bool inside(int i) const { return at(i) < length; }

  __device__ __forceinline__ void read(Floats<N> (&to)[kLoads], const void* x) const {
    for_each<kLoads>([&](int i) {
      to[i] = load<T, N>(static_cast<const T*>(x) + start + min(at(i), length - N)).floats();
    });
  }
};

template <class T, int N>
__global__ __launch_bounds__(kThreads) void measure_runs(const __grid_constant__ GroupNormParams p,
                                                         const __grid_constant__ Scratch scratch) {
  const Run<T, N> run(p, scratch);
  pdl_launch_and_wait();
  if (run.number >= scratch.runs) return;

  Floats<N> x[kLoads];
  run.read(x, p.x);
  float total = 0.0f, squares = 0.0f;
  for_each<kLoads>([&](int i) { total += run.inside(i) ? sum(x[i]) : 0.0f; });
  const float mean = warp_sum(total) / run.length;
  for_each<kLoads>([&](int i) { squares += run.inside(i) ? sum_of_squares(x[i] - mean) : 0.0f; });
  squares = warp_sum(squares);
  if (threadIdx.x % kWarpSize == 0) scratch.moments[run.number] = {mean, squares};
}

// A block for each group of each sample.
template <class T>
__global__ __launch_bounds__(kThreads) void merge_runs(const __grid_constant__ GroupNormParams p,
                                                       const __grid_constant__ Scratch scratch,
                                                       const int full_length) {
  const uint32_t channels = p.channels / p.groups, first = blockIdx.x * channels;
  const uint32_t per_channel = scratch.runs_per_channel.value;
  const float size = float(channels) * p.pixels;
  const auto value_at = [](const void* values, uint32_t index, float absent) {
    return values ? static_cast<float>(static_cast<const T*>(values)[index]) : absent;
  };
  pdl_launch_and_wait();

  // Means are taken as distances from the first one, which keeps their sum small.
  const float origin = scratch.moments[first * per_channel].mean + value_at(p.offset, first, 0.0f);
  const auto for_each_run = [&](auto visit) {
    for (uint32_t run = threadIdx.x; run < channels * per_channel; run += kThreads) {
      const Division<uint32_t> place = divide(run, scratch.runs_per_channel);
      const Moments moments = scratch.moments[first * per_channel + run];
      const float length = min(int64_t{full_length}, p.pixels - int64_t{place.remainder} * full_length);
      visit(length, moments.mean + value_at(p.offset, first + place.quotient, 0.0f) - origin,
            moments.squares);
    }
  };
  float total = 0.0f, squares = 0.0f;
  for_each_run([&](float length, float mean, float) { total = fmaf(length, mean, total); });
  const float group_mean = row_sum<0>(total) / size;
  for_each_run([&](float length, float mean, float own_squares) {
    squares += fmaf(length * (mean - group_mean), mean - group_mean, own_squares);
  });
  const float inverse_deviation = rsqrtf(row_sum<1>(squares) / size + p.eps);

  const uint32_t first_parameter = first % static_cast<uint32_t>(p.channels);
  for (uint32_t channel = threadIdx.x; channel < channels; channel += kThreads) {
    scratch.lines[first + channel] = {origin - value_at(p.offset, first + channel, 0.0f) + group_mean,
                                      inverse_deviation * value_at(p.weight, first_parameter + channel, 1.0f),
                                      value_at(p.bias, first_parameter + channel, 0.0f)};
  }
}

template <class T, int N>
__global__ __launch_bounds__(kThreads) void apply_lines(const __grid_constant__ GroupNormParams p,
                                                        const __grid_constant__ Scratch scratch) {
  const Run<T, N> run(p, scratch);
  pdl_launch_and_wait();
  if (run.number >= scratch.runs) return;

  Floats<N> x[kLoads];
  run.read(x, p.x);
  const Line line = scratch.lines[run.channel];
  for_each<kLoads>([&](int i) {
    x[i] = map([&](float value) { return fmaf(value - line.center, line.gain, line.bias); }, x[i]);
  });
  if (p.silu) for_each<kLoads>([&](int i) { x[i] = map(Silu<T>{}, x[i]); });
  for_each<kLoads>([&](int i) {
    if (run.inside(i)) store(static_cast<T*>(p.out) + run.start + run.at(i), pack<T>(x[i]));
  });
}

template <class T, int N>
Status launch_all(const GroupNormParams& p, const Scratch& scratch, Stream stream) {
  const LaunchShape over_runs{dim3(ceil_div(scratch.runs, kWarps)), dim3(kThreads)};
  const LaunchShape over_groups{dim3(p.samples * p.groups), dim3(kThreads)};
  Status status = launch<measure_runs<T, N>>(over_runs, stream, p, scratch);
  if (status.ok()) status = launch<merge_runs<T>>(over_groups, stream, p, scratch, run_length(N));
  return status.ok() ? launch<apply_lines<T, N>>(over_runs, stream, p, scratch) : status;
}

}  // namespace

int64_t workspace_floats(const GroupNormParams& p) {
  return (p.samples * p.channels * sizeof(Line) + Runs(p).count * sizeof(Moments)) / sizeof(float);
}

Status group_norm(const GroupNormParams& p, Stream stream) {
  const Runs runs(p);
  if (runs.count + kWarps > std::numeric_limits<int32_t>::max()) return {"the tensor is too large"};
  Line* lines = reinterpret_cast<Line*>(p.workspace);
  const Scratch scratch{lines, reinterpret_cast<Moments*>(lines + p.samples * p.channels),
                        Divisor<uint32_t>(runs.per_channel), static_cast<uint32_t>(runs.count)};
  return dispatch_dtype(p.dtype, [&](auto element) {
    using T = decltype(element);
    return runs.lanes > 1 ? launch_all<T, kVectorLanes<T>>(p, scratch, stream)
                          : launch_all<T, 1>(p, scratch, stream);
  });
}

}  // namespace ltx::conv
