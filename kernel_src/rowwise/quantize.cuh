// Rows to 8 bits, alone or as the last step of a norm. Q is E4M3 or int8_t.
#pragma once

#include "rowwise/grouped_norm.cuh"

namespace ltx::rowwise {
namespace {

template <class T, class Q>
__device__ __forceinline__ void quantize_row(const Row<kFp8Lanes>& from, const Share<kQuantizeVectors>& share,
                                             const QuantizedRows& out, uint32_t row) {
  constexpr int V = kQuantizeVectors;
  pdl_launch_and_wait();
  Slice<T, V> input;
  input.load(from, share.at);
  std::conditional_t<std::is_same_v<Q, int8_t>, Packed<T, kFp8Lanes>, Floats<kFp8Lanes>> x[1][V];
  for_each<V>([&](int v) {
    if constexpr (std::is_same_v<Q, int8_t>)
      x[0][v] = input.vectors[v];
    else
      x[0][v] = input[v];
  });
  write_quantized(Q{}, out, {row}, share, x);
}

template <class T, class Q>
__global__ __launch_bounds__(kMaxBlockThreads) void quantize_rows(
    const __grid_constant__ QuantizeParams p, const __grid_constant__ RowGrid<uint32_t> grid) {
  const uint32_t row = min(thread_row<uint32_t>(), grid.rows - 1);
  quantize_row<T, Q>({p.x, grid.index(row)},
                     {static_cast<uint32_t>(p.shape.width) / kFp8Lanes, thread_row<uint32_t>() < grid.rows},
                     p.out, row);
}

// A weight takes a few microseconds, so a launch for each would be half ramp.
template <class T, class Q>
__global__ __launch_bounds__(kMaxBlockThreads) void quantize_stacked_rows(
    const __grid_constant__ QuantizeStackParams p) {
  const uint32_t rows = p.first_rows[p.count];
  const uint32_t row = min(thread_row<uint32_t>(), rows - 1);
  int matrix = 0;
  for_each<kMaxStackedMatrices>([&](int i) { matrix = i < p.count && row >= p.first_rows[i] ? i : matrix; });
  Operand x;
  x.data = static_cast<const T*>(p.matrices[matrix]) + uint64_t{row - p.first_rows[matrix]} * p.width;
  quantize_row<T, Q>(Row<kFp8Lanes>(x),
                     {static_cast<uint32_t>(p.width) / kFp8Lanes, thread_row<uint32_t>() < rows}, p.out, row);
}

template <class Q>
struct QuantizedNormParamsOf : QuantizedNormParams {
  using Value = Q;
};

template <class T, class Q, bool kAdds, bool kCenters, Modulation kModulation>
struct QuantizingConfig : ResidentConfig<T, kAdds, kCenters, kModulation> {
  using Params = QuantizedNormParamsOf<Q>;
};

template <class Q>
Status quantize(const QuantizeParams& p, Stream stream) {
  const Plan plan = plan_quantize(p);
  if (plan.path != Path::kResident) return {"the rows do not fit the kernel"};
  return dispatch_half_dtype(p.x.dtype, [&](auto element) {
    return launch<quantize_rows<decltype(element), Q>>(launch_shape(plan, p.shape.rows()), stream, p,
                                                       RowGrid<uint32_t>(p.shape));
  });
}

template <class Q>
Status quantize_stack(const QuantizeStackParams& p, Stream stream) {
  // The plan of a single matrix, so that the sums have its order and the results its bits.
  QuantizeParams single;
  single.shape.width = p.width;
  single.out = p.out;
  single.x = {p.matrices[0], {}, size_of(p.dtype), p.dtype};
  const Plan plan = plan_quantize(single);
  if (plan.path != Path::kResident) return {"the rows do not fit the kernel"};
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    return launch<quantize_stacked_rows<decltype(element), Q>>(launch_shape(plan, p.first_rows[p.count]),
                                                               stream, p);
  });
}

template <class Q>
Status quantized_norm(const QuantizedNormParams& params, Stream stream) {
  if (!can_quantize_in_norm(params)) return {"this norm does not fit the kernel"};
  const QuantizedNormParamsOf<Q> p{params};
  const Plan plan = plan_norm(p);
  const float inverse_width = 1.0 / p.shape.width;
  return dispatch_half_dtype(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    const auto run = [&](auto config) {
      return launch<resident_norm<decltype(config)>>(launch_shape(plan, p.shape.rows()), stream, p,
                                                     RowGrid<uint32_t>(p.shape), inverse_width,
                                                     plan.prefetch_distance);
    };
    if (p.residual) return run(QuantizingConfig<T, Q, true, false, Modulation::kNone>{});
    if (!p.scale) return run(QuantizingConfig<T, Q, false, false, Modulation::kNone>{});
    return dispatch_bool(p.centered, [&](auto centers) {
      constexpr bool kCenters = decltype(centers)::value;
      if (plan.path == Path::kGrouped) return launch_grouped_norm<T, kCenters>(p, plan, stream);
      if (!p.scale_table) return run(QuantizingConfig<T, Q, false, kCenters, Modulation::kNoTables>{});
      return run(QuantizingConfig<T, Q, false, kCenters, Modulation::kWithTables>{});
    });
  });
}

template <class Q>
Quantizers quantizers_of() {
  return {quantize<Q>, quantize_stack<Q>, quantized_norm<Q>};
}

}  // namespace
}  // namespace ltx::rowwise
