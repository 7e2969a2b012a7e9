// Rows to e4m3, alone or as the last step of a norm. It is built for Hopper, like the product that reads
// them.
#include "rowwise/resident_norm.cuh"

namespace ltx::rowwise {
namespace {

template <class T>
__global__ __launch_bounds__(kMaxBlockThreads) void quantize_rows(
    const __grid_constant__ QuantizeParams p, const __grid_constant__ RowGrid<uint32_t> grid) {
  constexpr int V = kQuantizeVectors;
  const uint32_t vectors = static_cast<uint32_t>(p.shape.width) / kFp8Lanes;
  const uint32_t row = min(thread_row<uint32_t>(), grid.rows - 1);
  const uint32_t own_vectors = thread_row<uint32_t>() < grid.rows ? vectors : 0;
  uint32_t at[V];
  for_each<V>([&](int v) { at[v] = min(threadIdx.x + v * blockDim.x, vectors - 1); });
  enter_grid();

  Slice<T, V> input;
  input.load({p.x, grid.index(row)}, at);
  Floats<kFp8Lanes> x[V];
  for_each<V>([&](int v) { x[v] = input[v]; });
  write_quantized(p.out, row, vectors, x, at,
                  [&](int v) { return threadIdx.x + v * blockDim.x < own_vectors; });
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
    if (p.residual) return run(QuantizingConfig<T, true, Modulation::kNone>{});
    if (p.scale) return run(QuantizingConfig<T, false, Modulation::kWithTables>{});
    return run(QuantizingConfig<T, false, Modulation::kNone>{});
  });
}

}  // namespace ltx::rowwise
