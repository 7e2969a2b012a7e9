// Rows to e4m3, alone or as the last step of a norm. It is built for Hopper, like the product that reads
// them.
#include "rowwise/grouped_norm.cuh"

namespace ltx::rowwise {
namespace {

template <class T>
__global__ __launch_bounds__(kMaxBlockThreads) void quantize_rows(
    const __grid_constant__ QuantizeParams p, const __grid_constant__ RowGrid<uint32_t> grid) {
  constexpr int V = kQuantizeVectors;
  const Share<V> share(static_cast<uint32_t>(p.shape.width) / kFp8Lanes, thread_row<uint32_t>() < grid.rows);
  const uint32_t row = min(thread_row<uint32_t>(), grid.rows - 1);
  enter_grid();

  Slice<T, V> input;
  input.load({p.x, grid.index(row)}, share.at);
  Floats<kFp8Lanes> x[1][V];
  for_each<V>([&](int v) { x[0][v] = input[v]; });
  write_quantized(p.out, {row}, share, x);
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
    if (plan.path == Path::kGrouped) return launch_grouped_norm<T, false>(p, plan, stream);
    if (p.residual) return run(QuantizingConfig<T, true, Modulation::kNone>{});
    if (p.scale) return run(QuantizingConfig<T, false, Modulation::kWithTables>{});
    return run(QuantizingConfig<T, false, Modulation::kNone>{});
  });
}

}  // namespace ltx::rowwise
