// The gradients of the activations, gated or not.
#include "device/activation.cuh"
#include "rowwise/rows.cuh"

namespace ltx::rowwise {
namespace {

constexpr int kBlockThreads = 128;
constexpr int V = 2;

// An activation and its derivative. T is the output type, as in device/activation.cuh.
struct Tangent {
  float value, slope;
};

// Of x * sigmoid(z), where z grows by `z_slope` for each unit of x.
template <class T>
__device__ __forceinline__ Tangent sigmoid_gate_tangent(float x, float z, float z_slope) {
  const float sigmoid = sigmoid_gate<T>(1.0f, z), value = x * sigmoid;
  return {value, fmaf(value * (1.0f - sigmoid), z_slope, sigmoid)};
}

template <class T>
struct SiluTangent {
  __device__ __forceinline__ Tangent operator()(float x) const { return sigmoid_gate_tangent<T>(x, x, 1.0f); }
};

template <class T>
struct GeluTanhTangent {
  __device__ __forceinline__ Tangent operator()(float x) const {
    constexpr float kLinear = 1.5957691216057308f, kCubic = 0.044715f * kLinear;
    const float square = fminf(x * x, 1e4f);  // long saturated there; infinity times zero would be NaN
    return sigmoid_gate_tangent<T>(x, x * fmaf(square, kCubic, kLinear), fmaf(square, 3 * kCubic, kLinear));
  }
};

template <class T>
struct GeluTangent {
  __device__ __forceinline__ Tangent operator()(float x) const {
    const float below = fmaf(erff(x * 0.7071067811865476f), 0.5f, 0.5f);
    const float density = 0.3989422804014327f * ptx::exp2(-0.5f * kLog2E * x * x);
    return {x * below, fmaf(x, density, below)};
  }
};

// As in the forward kernel, threads are dealt to rows without regard to blocks.
template <class T, class Function>
__global__ __launch_bounds__(kBlockThreads) void activation_gradients(
    const __grid_constant__ ActivationBackwardParams p, const __grid_constant__ RowGrid<uint32_t> grid,
    const __grid_constant__ Divisor<uint32_t> threads_per_row) {
  constexpr int N = kVectorLanes<T>;

  const auto [row, first] = divide(blockIdx.x * kBlockThreads + threadIdx.x, threads_per_row);
  const uint32_t vectors = row < grid.rows ? static_cast<uint64_t>(p.shape.width) / N : 0;
  const uint32_t out_vectors = static_cast<uint64_t>(p.out_width) / N;
  const RowIndex<uint64_t> index = wide_index(grid, row);
  const Row<N> grad_row(p.grad, index), x_row(p.x, index), factor_row(p.factor, index);
  pdl_launch_and_wait();

  Packed<T, N> grad[V], x[V], factor[V];
#pragma unroll
  for (int v = 0; v < V; ++v) {
    const uint32_t at = first + v * threads_per_row.value;
    if (at >= vectors) continue;
    grad[v] = grad_row.template packed<T>(at);
    x[v] = x_row.template packed<T>(at);
    if (p.factor) factor[v] = factor_row.template packed<T>(at);
  }
#pragma unroll
  for (int v = 0; v < V; ++v) {
    const uint32_t at = first + v * threads_per_row.value;
    if (at >= vectors) continue;
    Floats<N> values = x[v].floats(), slopes;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Tangent tangent = Function{}(values[i]);
      values[i] = tangent.value, slopes[i] = tangent.slope;
    }
    const Floats<N> g = grad[v].floats();
    if (p.factor) {
      OutputRow<T, N>(p.grad_factor, row, out_vectors).write(at, g * values);
      slopes = slopes * factor[v].floats();
    }
    OutputRow<T, N>(p.grad_x, row, out_vectors).write(at, g * slopes);
  }
}

}  // namespace

Status activation_backward(const ActivationBackwardParams& p, Stream stream) {
  int64_t threads = ceil_div(p.shape.width / vector_lanes(p.x.dtype), V);
  if (threads > 1024) threads = round_up(threads, 32);  // keeps the second loads on cache-line boundaries
  const LaunchShape shape{dim3(ceil_div(p.shape.rows() * threads, kBlockThreads)), dim3(kBlockThreads)};

  return dispatch_dtype(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    const auto run = [&](auto function) {
      return launch<activation_gradients<T, decltype(function)>>(shape, stream, p, RowGrid<uint32_t>(p.shape),
                                                                 Divisor<uint32_t>(threads));
    };
    switch (p.activation) {
      case Activation::kGelu: return run(GeluTangent<T>{});
      case Activation::kGeluTanh: return run(GeluTanhTangent<T>{});
      default: return run(SiluTangent<T>{});
    }
  });
}

}  // namespace ltx::rowwise
