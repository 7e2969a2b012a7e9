// The gradients of the norms, of the modulation after them and of the gated residual before them.
//
// With n = norm(sum), r its inverse RMS and g = grad * weight * (1 + scale), the sum's gradient is
//   r * (g - n * mean(g * n) - mean(g)) + grad_sum,
// where only a LayerNorm has mean(g). The row is in registers anyway, so r is computed again, not stored.
#include <cstring>

#include "rowwise/grad_accumulator.cuh"
#include "rowwise/resident_norm.cuh"

namespace ltx::rowwise {
namespace {

constexpr int V = kResidentVectors;

struct Schedule {
  RowGrid<uint32_t> grid;
  uint32_t group_rows;
  Divisor<uint32_t> chunks;
  float* partials[kParamGrads];
  float inverse_width;
};

// A thread's place in the row that its block is at. Past the end of either, it repeats the last vector or
// the last row, with gradients of zero: it adds nothing to any sum, and needs no branch.
template <class T>
struct Place {
  static constexpr int N = kVectorLanes<T>;
  using Slice = rowwise::Slice<T, V>;

  uint32_t vectors, at[V];
  uint32_t row, own_vectors;
  RowIndex<uint64_t> index;

  __device__ __forceinline__ explicit Place(uint32_t width) : vectors(width / N) {
    for_each<V>([&](int v) { at[v] = min(threadIdx.x + v * blockDim.x, vectors - 1); });
  }

  __device__ __forceinline__ void move_to(const RowGrid<uint32_t>& grid, uint32_t own_row, uint32_t end) {
    row = min(own_row, end - 1);
    own_vectors = own_row < end ? vectors : 0;
    index = wide_index(grid, row);
  }

  __device__ __forceinline__ bool is_inside(int v) const {
    return threadIdx.x + v * blockDim.x < own_vectors;
  }

  // Repeated rows count, so that their statistics are finite.
  template <class Part>
  __device__ __forceinline__ float own_total(Part part) const {
    float total = 0.0f;
    for_each<V>([&](int v) { total += threadIdx.x + v * blockDim.x < vectors ? part(v) : 0.0f; });
    return total;
  }

  __device__ __forceinline__ Slice read(const Operand& operand) const {
    Slice slice;
    slice.load({operand, index}, at);
    return slice;
  }

  __device__ __forceinline__ Slice read_gradient(const Operand& operand) const {
    const char* start = Row<N>(operand, index).start;
    Slice slice;
    for_each<V>([&](int v) {
      uint32_t words[4];
      ptx::load_or_zero<true>(words, start + uint64_t{at[v]} * kVectorBytes, is_inside(v));
      memcpy(&slice.vectors[v], words, kVectorBytes);
    });
    return slice;
  }

  // One row of any dtype. The loads share a branch, and so one wait.
  __device__ __forceinline__ void read_or_ones(const Operand& operand, Floats<N> (&out)[V]) const {
    const auto read_as = [&](auto element) {
      for_each<V>([&](int v) { out[v] = Row<N>(operand).template floats<decltype(element)>(at[v]); });
    };
    if (!operand) return for_each<V>([&](int v) { out[v] = map([](float) { return 1.0f; }, Floats<N>{}); });
    switch (operand.dtype) {
      case Dtype::kFloat16: return read_as(__half{});
      case Dtype::kBFloat16: return read_as(__nv_bfloat16{});
      default: return read_as(float{});
    }
  }

  __device__ __forceinline__ Floats<N> plus_table(const Slice& values, const Operand& table, int v) const {
    return table ? values[v] + Row<N>(table).template floats<T>(at[v]) : values[v];
  }

  __device__ __forceinline__ void write(void* out, int v, const Floats<N>& values) const {
    OutputRow<T, N>(out, row, vectors).write_if(is_inside(v), at[v], pack<T>(values));
  }
};

// The accumulators leave registers for few rows at a time, so a block asks L2 for its next row meanwhile.
template <NormVariant kVariant>
__device__ __forceinline__ void prefetch(const NormBackwardParams& p, const RowGrid<uint32_t>& grid,
                                         uint32_t row, uint32_t vectors) {
  const bool narrow = blockDim.x < kWarpSize;  // a warp would issue its rows' bulk requests one by one
  if (!narrow && threadIdx.x > 0) return;
  const RowIndex<uint64_t> index = wide_index(grid, row);
  const auto ask_for = [&](const Operand& operand) {
    const char* start = Row<1>(operand, index).start;
    if (narrow) {
      ptx::prefetch_line_to_l2(start + min(V * threadIdx.x, vectors - 1) * kVectorBytes);
    } else {
      ptx::prefetch_to_l2(start, vectors * kVectorBytes);
    }
  };
  if (kVariant != NormVariant::kGateAlone) ask_for(p.sum), ask_for(p.grad);
  if (p.grad_sum) ask_for(p.grad_sum);
  if (has_grad(kVariant, kGate) && p.update) ask_for(p.update);
}

// Turns x into norm(x), and returns its inverse RMS.
template <class T, int N>
__device__ __forceinline__ float normalize(Floats<N> (&x)[V], const NormBackwardParams& p,
                                           const Place<T>& place, float inverse_width) {
  if (p.centered) {
    float total = place.own_total([&](int v) { return sum(x[v]); });
    const float mean = exact_mean(row_sum<0>(total), place.vectors * N, inverse_width);
    for_each<V>([&](int v) { x[v] = x[v] - mean; });
  }
  float squares = place.own_total([&](int v) { return sum_of_squares(x[v]); });
  const float inverse_rms = rsqrtf(fmaf(row_sum<1>(squares), inverse_width, p.eps));
  for_each<V>([&](int v) { x[v] = x[v] * inverse_rms; });
  return inverse_rms;
}

// Every row takes at least two row sums, so the barrier of one guards the reuse of the other's slot.
template <class T, NormVariant kVariant>
__global__ __launch_bounds__(resident_threads(kVariant)) void norm_gradients(
    const __grid_constant__ NormBackwardParams p, const __grid_constant__ Schedule s) {
  constexpr int N = kVectorLanes<T>;
  using Slice = rowwise::Slice<T, V>;

  const Division<uint32_t> group_and_chunk = divide(blockIdx.x, s.chunks);
  const uint32_t start = group_and_chunk.quotient * s.group_rows, end = start + s.group_rows;
  const uint32_t step = s.chunks.value * blockDim.y;
  uint32_t first = start + group_and_chunk.remainder * blockDim.y;
  Place<T> place(p.shape.width);
  GradAccumulator<kVariant, N, V> acc;
  pdl_launch_and_wait();

  // With a scale there are no registers for the weight, which then comes from L1 for each row.
  constexpr bool kModulates = has_grad(kVariant, kScale);
  Floats<N> weight[V];
  if constexpr (!kModulates && kVariant != NormVariant::kGateAlone) {
    if (first + threadIdx.y < end) prefetch<kVariant>(p, s.grid, first + threadIdx.y, place.vectors);
    place.read_or_ones(p.weight, weight);
  }

#pragma unroll 1
  for (; first < end; first += step) {
    place.move_to(s.grid, first + threadIdx.y, end);
    const auto look_ahead = [&] {
      if (place.row + step < end) prefetch<kVariant>(p, s.grid, place.row + step, place.vectors);
    };
    Slice grad_sum, update, gate;
    const auto read_residual_side = [&] {
      if (p.grad_sum) grad_sum = place.read_gradient(p.grad_sum);
      if constexpr (has_grad(kVariant, kGate)) {
        gate = place.read(p.gate);
        if (p.update) update = place.read(p.update);
      }
    };

    Floats<N> g[V];
    if constexpr (kVariant == NormVariant::kGateAlone) {
      read_residual_side();
      look_ahead();
      for_each<V>([&](int v) { g[v] = grad_sum[v]; });
    } else {
      const Slice input = place.read(p.sum), grad = place.read_gradient(p.grad);
      Slice scale;
      if constexpr (kModulates) scale = place.read(p.scale);
      look_ahead();

      Floats<N> n[V];
      for_each<V>([&](int v) { n[v] = input[v]; });
      const float inverse_rms = normalize(n, p, place, s.inverse_width);

      float along = 0.0f;
      for_each<V>([&](int v) {
        Floats<N> unweighted = g[v] = grad[v];
        acc.template add<kShift>(v, g[v]);
        if constexpr (kModulates) {
          if (p.weight) g[v] = g[v] * Row<N>(p.weight).floats(place.at[v]);
          acc.template add_product<kScale>(v, g[v], n[v]);
          if (p.grad_scale) place.write(p.grad_scale, v, g[v] * n[v]);
          const Floats<N> gain = place.plus_table(scale, p.scale_table, v);
          g[v] = fma(g[v], gain, g[v]), unweighted = fma(unweighted, gain, unweighted);
        } else {
          g[v] = g[v] * weight[v];
        }
        acc.template add_product<kWeight>(v, unweighted, n[v]);
        along += sum(g[v] * n[v]);
      });

      read_residual_side();  // as late as the row sums can still hide it
      const float factor = -inverse_rms * s.inverse_width;
      const float slope = row_sum<2>(along) * factor;
      const float offset = p.centered ? row_sum<3>(sum(g[0] + g[1])) * factor : 0.0f;
      for_each<V>([&](int v) {
        g[v] =
            map([=](float own, float normed) { return fmaf(own, inverse_rms, fmaf(normed, slope, offset)); },
                g[v], n[v]);
      });
      if (p.grad_sum) for_each<V>([&](int v) { g[v] = g[v] + grad_sum[v]; });
      for_each<V>([&](int v) { place.write(p.grad_residual, v, g[v]); });
    }

    if constexpr (has_grad(kVariant, kGate)) {
      for_each<V>(
          [&](int v) { place.write(p.grad_update, v, g[v] * place.plus_table(gate, p.gate_table, v)); });
      if (p.update) for_each<V>([&](int v) { acc.template add_product<kGate>(v, g[v], update[v]); });
      if (p.grad_gate) for_each<V>([&](int v) { place.write(p.grad_gate, v, g[v] * update[v]); });
    }
  }
  acc.write(s.partials, p.shape.width);
}

}  // namespace

Status norm_backward(const NormBackwardParams& p, const Reductions& reductions, const NormBackwardPlan& plan,
                     float* workspace, Stream stream) {
  if (!plan.status.ok()) return plan.status;
  Schedule schedule{RowGrid<uint32_t>(p.shape),
                    static_cast<uint32_t>(p.shape.rows() / plan.groups),
                    Divisor<uint32_t>(plan.chunks),
                    {},
                    static_cast<float>(1.0 / p.shape.width)};
  for (const Reduction& each : reductions)
    schedule.partials[each.param] = workspace + plan.grad_offsets[each.param];
  const LaunchShape shape{dim3(plan.groups * plan.chunks), dim3(plan.threads_per_row, plan.rows_per_block)};

  Status status = dispatch_dtype(p.dtype(), [&](auto element) {
    using T = decltype(element);
    switch (plan.variant) {
      case NormVariant::kWeighted:
        return launch<norm_gradients<T, NormVariant::kWeighted>>(shape, stream, p, schedule);
      case NormVariant::kAffine:
        return launch<norm_gradients<T, NormVariant::kAffine>>(shape, stream, p, schedule);
      case NormVariant::kModulated:
        return launch<norm_gradients<T, NormVariant::kModulated>>(shape, stream, p, schedule);
      case NormVariant::kGated:
        return launch<norm_gradients<T, NormVariant::kGated>>(shape, stream, p, schedule);
      default: return launch<norm_gradients<T, NormVariant::kGateAlone>>(shape, stream, p, schedule);
    }
  });
  return status.ok() && reductions.count > 0
             ? reduce_grads(reductions, plan, p.shape.width, workspace, stream)
             : status;
}

}  // namespace ltx::rowwise
