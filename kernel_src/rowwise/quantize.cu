// Rows to e4m3, alone or as the last step of a norm. It is built for Hopper, like the GEMM that reads
// them.
#include "rowwise/grouped_norm.cuh"

namespace ltx::rowwise {
namespace {

template <class T>
__device__ __forceinline__ void quantize_row(const Row<kFp8Lanes>& from, const Share<kQuantizeVectors>& share,
                                             const QuantizedRows& out, uint32_t row) {
  constexpr int V = kQuantizeVectors;
  pdl_launch_and_wait();
  Slice<T, V> input;
  input.load(from, share.at);
  Floats<kFp8Lanes> x[1][V];
  for_each<V>([&](int v) { x[0][v] = input[v]; });
  write_quantized(out, {row}, share, x);
}

template <class T>
__global__ __launch_bounds__(kMaxBlockThreads) void quantize_rows(
    const __grid_constant__ QuantizeParams p, const __grid_constant__ RowGrid<uint32_t> grid) {
  const uint32_t row = min(thread_row<uint32_t>(), grid.rows - 1);
  quantize_row<T>({p.x, grid.index(row)},
                  {static_cast<uint32_t>(p.shape.width) / kFp8Lanes, thread_row<uint32_t>() < grid.rows},
                  p.out, row);
}

// A weight takes a few microseconds, so a launch for each would be half ramp.
template <class T>
__global__ __launch_bounds__(kMaxBlockThreads) void quantize_stacked_rows(
    const __grid_constant__ QuantizeStackParams p) {
  const uint32_t rows = p.first_rows[p.count];
  const uint32_t row = min(thread_row<uint32_t>(), rows - 1);
  int matrix = 0;
  for_each<kMaxStackedMatrices>([&](int i) { matrix = i < p.count && row >= p.first_rows[i] ? i : matrix; });
  Operand x;
  x.data = static_cast<const T*>(p.matrices[matrix]) + uint64_t{row - p.first_rows[matrix]} * p.width;
  quantize_row<T>(Row<kFp8Lanes>(x),
                  {static_cast<uint32_t>(p.width) / kFp8Lanes, thread_row<uint32_t>() < rows}, p.out, row);
}

template <class T, bool kAdds, Modulation kModulation>
struct QuantizingConfig : ResidentConfig<T, kAdds, false, kModulation> {
  using Params = QuantizedNormParams;
};

}  // namespace

Status quantize(const QuantizeParams& p, Stream stream) {
  const Plan plan = plan_quantize(p);
  if (plan.path != Path::kResident) return {"the rows do not fit the kernel"};
  return dispatch_half_dtype(p.x.dtype, [&](auto element) {
    return launch<quantize_rows<decltype(element)>>(launch_shape(plan, p.shape.rows()), stream, p,
                                                    RowGrid<uint32_t>(p.shape));
  });
}

Status quantize_stack(const QuantizeStackParams& p, Stream stream) {
  // The plan of a single matrix, so that the sums have its order and the results its bits.
  QuantizeParams single;
  single.shape.width = p.width;
  single.x = {p.matrices[0], {}, size_of(p.dtype), p.dtype};
  const Plan plan = plan_quantize(single);
  if (plan.path != Path::kResident) return {"the rows do not fit the kernel"};
  return dispatch_half_dtype(p.dtype, [&](auto element) {
    return launch<quantize_stacked_rows<decltype(element)>>(launch_shape(plan, p.first_rows[p.count]), stream,
                                                            p);
  });
}

Status quantized_norm(const QuantizedNormParams& p, Stream stream) {
  if (!can_quantize_in_norm(p)) return {"this norm does not fit the kernel"};
  const Plan plan = plan_norm(p);
  const float inverse_width = 1.0 / p.shape.width;
  return dispatch_half_dtype(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    const auto run = [&](auto config) {
      return launch<resident_norm<decltype(config)>>(launch_shape(plan, p.shape.rows()), stream, p,
                                                     RowGrid<uint32_t>(p.shape), inverse_width,
                                                     plan.prefetch_distance);
    };
    if (plan.path == Path::kGrouped) return launch_grouped_norm<T, false>(p, plan, stream);
    if (p.residual) return run(QuantizingConfig<T, true, Modulation::kNone>{});
    if (p.scale) return run(QuantizingConfig<T, false, Modulation::kWithTables>{});
    return run(QuantizingConfig<T, false, Modulation::kNone>{});
  });
}

}  // namespace ltx::rowwise
