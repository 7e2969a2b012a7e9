// RoPE tables and timestep embeddings, in fp32.
#include <cmath>

#include "bindings/library.h"
#include "bindings/tensor.h"
#include "rowwise/api.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
// With a `grid`, `coords` only gives the device.
TensorPair rope_tables(const Tensor& coords, const Sizes& grid, const std::vector<double>& scales,
                       const std::vector<double>& extents, int64_t width, double theta, bool in_fp64) {
  const DeviceScope device("coords", coords);
  const int64_t axes = extents.size();
  require(axes > 0 && axes <= rowwise::kMaxRopeAxes && scales.size() == extents.size() &&
              (grid.empty() || grid.size() == extents.size()),
          "extents", "must be 1 to ", rowwise::kMaxRopeAxes, ", as many as the scales and the grid's sizes");
  require(width >= 2 * axes && width <= rowwise::kMaxSinusoids, "width", "must be from twice the axes to ",
          rowwise::kMaxSinusoids);
  rowwise::RopeTablesParams p;
  int64_t batch = 1, tokens = 1;
  const auto require_rows = [](const char* name, int64_t first, int64_t second) {
    require(first > 0 && second > 0 && first <= rowwise::kMaxTableRows / second, name, "must give 1 to ",
            rowwise::kMaxTableRows, " rows");
  };
  for (int64_t axis = axes; axis-- > 0;) {
    const int64_t steps = grid.empty() ? 1 : grid[axis];
    require_rows("grid", steps, tokens);
    p.axes[axis] = {static_cast<int>(steps), static_cast<int>(tokens), static_cast<float>(scales[axis]),
                    static_cast<float>(1 / extents[axis])};
    tokens *= steps;
  }
  if (grid.empty()) {
    require(coords.dim() == 4 && coords.size(1) == axes && (coords.size(3) == 1 || coords.size(3) == 2) &&
                dtype_of("coords", coords) == Dtype::kFloat32,
            "coords", "must be float32 [B, axes, S, 1 or 2]");
    batch = coords.size(0), tokens = coords.size(2);
    require_rows("coords", batch, tokens);
    p.coords = static_cast<const float*>(coords.const_data_ptr());
    for (int dim = 0; dim < 4; ++dim) p.strides[dim] = coords.size(dim) == 1 ? 0 : coords.stride(dim);
  }
  const Tensor cos = allocate(coords, {batch, tokens, width}, Dtype::kFloat32),
               sin = allocate(coords, {batch, tokens, width}, Dtype::kFloat32);
  p.batch = batch, p.tokens = tokens, p.axis_count = axes, p.width = width;
  p.theta = theta, p.in_fp64 = in_fp64;
  p.cos = floats_of(cos), p.sin = floats_of(sin);
  check("rope_tables", rowwise::rope_tables(p, device.stream()));
  return {cos, sin};
}

Tensor timestep_embedding(const Tensor& timesteps, int64_t frequencies, double period, double span,
                          double scale, bool cos_first) {
  const DeviceScope device("timesteps", timesteps);
  require(timesteps.dim() == 1 && timesteps.size(0) <= rowwise::kMaxTableRows, "timesteps",
          "must be a vector of at most ", rowwise::kMaxTableRows);
  require(frequencies > 0 && frequencies <= rowwise::kMaxSinusoids, "frequencies", "must be 1 to ",
          rowwise::kMaxSinusoids);
  rowwise::TimestepParams p;
  p.count = timesteps.size(0), p.frequencies = frequencies;
  p.timesteps = row_scales_of(device, "timesteps", timesteps, p.count);
  p.log_lowest = -std::log(period), p.inverse_span = 1 / span, p.scale = scale, p.cos_first = cos_first;
  Tensor out = allocate(timesteps, {p.count, 2 * frequencies}, Dtype::kFloat32);
  p.out = floats_of(out);
  if (p.count > 0) check("timestep_embedding", rowwise::timestep_embedding(p, device.stream()));
  return out;
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(rope_tables,
                "(Tensor coords, int[] grid, float[] scales, float[] extents, int width, float theta, "
                "bool in_fp64) -> (Tensor, Tensor)"),
    LTX_CUDA_OP(timestep_embedding,
                "(Tensor timesteps, int frequencies, float period, float span, float scale, bool cos_first) "
                "-> Tensor"),
};

}  // namespace
}  // namespace ltx::bindings
