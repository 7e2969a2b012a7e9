// Activations, gated activations and the gated residual add: one kernel over a small functor.
#include <utility>

#include "device/activation.cuh"
#include "rowwise/rows.cuh"

namespace ltx::rowwise {
namespace {

constexpr int kBlockThreads = 128;

template <int N>
constexpr int kLoadsPerThread = N == 1 ? 4 : 2;

template <class Activation>
struct Gated {
  __device__ __forceinline__ float operator()(float x, float factor) const { return Activation{}(x)*factor; }
};

template <class T, class Activation>
struct Rounded {
  __device__ __forceinline__ float operator()(float x) const { return rounded<T>(Activation{}(x)); }
};

struct GatedAdd {
  __device__ __forceinline__ float operator()(float x, float residual, float gate, float table) const {
    return fmaf(gate + table, x, residual);
  }
};

template <int N>
using IndexFor = std::conditional_t<N == 1, uint64_t, uint32_t>;

template <int N, int kInputs>
struct Arguments {
  Operand inputs[kInputs];
  void* out;
  RowGrid<IndexFor<N>> grid;
  IndexFor<N> vectors_per_row;
  Divisor<IndexFor<N>> threads_per_row;
};

// Threads are dealt to rows without regard to blocks, so no width leaves part of a block idle.
template <class T, int N, class Function, int... kInput>
__global__ __launch_bounds__(kBlockThreads) void elementwise(
    const __grid_constant__ Arguments<N, sizeof...(kInput)> p) {
  using Index = IndexFor<N>;
  constexpr int V = kLoadsPerThread<N>;

  const auto [row, first] = divide(Index{blockIdx.x} * kBlockThreads + threadIdx.x, p.threads_per_row);
  const Index vectors = row < p.grid.rows ? p.vectors_per_row : 0;
  const auto index = p.grid.index(row);
  const Row<N> rows[] = {Row<N>(p.inputs[kInput], index)...};
  pdl_launch_and_wait();

  Packed<T, N> values[V][sizeof...(kInput)];
#pragma unroll
  for (int v = 0; v < V; ++v) {
    const Index at = first + v * p.threads_per_row.value;
    if (at < vectors) ((values[v][kInput] = rows[kInput].template packed<T>(at)), ...);
  }
#pragma unroll
  for (int v = 0; v < V; ++v) {
    const Index at = first + v * p.threads_per_row.value;
    if (at < vectors)
      OutputRow<T, N>(p.out, row, vectors).write(at, map(Function{}, values[v][kInput].floats()...));
  }
}

// Runs over the whole vectors of each row, from `first_column` on.
template <class T, int N, class Function, int... kInput, class... Inputs>
Status launch_elementwise(std::integer_sequence<int, kInput...>, const Shape& shape, int64_t first_column,
                          void* out, Stream stream, const Inputs&... inputs) {
  using Index = IndexFor<N>;
  const int64_t vectors = (shape.width - first_column) / N;
  int64_t threads_per_row = ceil_div(vectors, kLoadsPerThread<N>);
  // Whole warps on a long row keep each thread's later loads on cache-line boundaries.
  if (threads_per_row > 1024) threads_per_row = round_up(threads_per_row, 32);

  Arguments<N, sizeof...(kInput)> arguments{{inputs...},
                                            static_cast<T*>(out) + first_column,
                                            RowGrid<Index>(shape),
                                            static_cast<Index>(vectors),
                                            Divisor<Index>(threads_per_row)};
  for (Operand& input : arguments.inputs) {
    input.data = static_cast<const char*>(input.data) + first_column * input.column_stride;
  }
  const LaunchShape grid{dim3(ceil_div(shape.rows() * threads_per_row, kBlockThreads)), dim3(kBlockThreads)};
  return launch<elementwise<T, N, Function, kInput...>>(grid, stream, arguments);
}

template <class T, class Function, class... Inputs>
Status apply(const Shape& shape, void* out, Stream stream, const Inputs&... inputs) {
  constexpr int N = kVectorLanes<T>;
  constexpr auto kEachInput = std::make_integer_sequence<int, sizeof...(Inputs)>{};

  // A flat tensor of odd size leaves only its last few elements to the scalar kernel.
  const int64_t tail = shape.width % N;
  const bool vectorized = ((is_vectorizable(inputs, N) && fits_32_bits(inputs)) && ...) &&
                          fits_32_bits(shape.rows() * shape.width / N) &&
                          (tail == 0 || (shape.rows() == 1 && shape.width > N));
  if (vectorized) {
    const Status status = launch_elementwise<T, N, Function>(kEachInput, shape, 0, out, stream, inputs...);
    if (!status.ok() || tail == 0) return status;
  }
  return launch_elementwise<T, 1, Function>(kEachInput, shape, vectorized ? shape.width - tail : 0, out,
                                            stream, inputs...);
}

template <class T, class Function>
Status activate_with(const ActivationParams& p, Stream stream) {
  return p.factor ? apply<T, Gated<Function>>(p.shape, p.out, stream, p.x, p.factor)
                  : apply<T, Function>(p.shape, p.out, stream, p.x);
}

}  // namespace

Status activate(const ActivationParams& p, Stream stream) {
  return dispatch_dtype(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    if (p.rounds_first) return apply<T, Gated<Rounded<T, Silu<T>>>>(p.shape, p.out, stream, p.x, p.factor);
    switch (p.activation) {
      case Activation::kGelu: return activate_with<T, Gelu<T>>(p, stream);
      case Activation::kGeluTanh: return activate_with<T, GeluTanh<T>>(p, stream);
      default: return activate_with<T, Silu<T>>(p, stream);
    }
  });
}

Status gated_add(const GatedAddParams& p, Stream stream) {
  return dispatch_dtype(p.x.dtype, [&](auto element) {
    return apply<decltype(element), GatedAdd>(p.shape, p.out, stream, p.x, p.residual, p.gate, p.gate_table);
  });
}

}  // namespace ltx::rowwise
