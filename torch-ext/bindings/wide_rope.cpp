// A norm that spans the heads, and a rotary embedding that does not.
#include "bindings/library.h"
#include "bindings/row_layout.h"
#include "rowwise/plan.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
// Without k, the second result is empty.
TensorPair wide_norm_rope(const Tensor& q, const OptionalTensor& k, const OptionalTensor& q_weight,
                          const OptionalTensor& k_weight, const Tensor& cos, const Tensor& sin, double eps,
                          bool interleaved) {
  const DeviceScope device("q", q);
  const Sizes sizes = sizes_of(q);
  const Dtype dtype = dtype_of("q", q);
  const int lanes = vector_lanes(dtype);
  require(dtype != Dtype::kFloat32, "q", "must be float16 or bfloat16");
  require(sizes.size() == 4 && sizes[3] % (2 * lanes) == 0 &&
              sizes[2] * sizes[3] <= rowwise::kMaxWideRopeWidth && sizes[0] * sizes[1] <= INT32_MAX,
          "q", "must be [B, S, H, D], with a multiple of 16 for D, and H * D up to ",
          rowwise::kMaxWideRopeWidth);
  require(!k || sizes_of(*k) == sizes, "k", "must have the shape of q");
  require(dtype_of("cos", cos) == dtype || dtype_of("cos", cos) == Dtype::kFloat32, "cos",
          "must be float32, or have the dtype of q");
  require(sin.scalar_type() == cos.scalar_type(), "sin", "must have the dtype of cos");
  const TensorPair out{allocate(q, sizes), allocate(q, k ? sizes : Sizes{0})};
  if (q.numel() == 0) return out;

  std::vector<Tensor> copies;  // until the launch
  const auto read = [&](const char* name, const Tensor& tensor, const Sizes& own, rowwise::Operand* operand) {
    describe(device, own, {name, tensor, operand});
    if (rowwise::is_vectorizable(*operand, lanes)) return;
    describe(device, own, {name, copies.emplace_back(contiguous_copy(name, tensor, own)), operand});
  };
  const auto bind = [&](const char* name, const Tensor& x, const OptionalTensor& weight, const Tensor& to,
                        rowwise::RopeInput& input) {
    require_dtype_of(q, name, x);
    if (weight) require_dtype_of(q, "weight", *weight);
    read(name, x, sizes, &input.x);
    if (weight) read("weight", *weight, {sizes[2] * sizes[3]}, &input.weight);
    input.heads = sizes[2];
    input.out = to.mutable_data_ptr();
  };
  rowwise::RopeParams p;
  p.batch = sizes[0], p.tokens = sizes[1], p.head_dim = sizes[3];
  p.pairing = interleaved ? rowwise::Pairing::kAdjacentCompact : rowwise::Pairing::kHalves;
  p.eps = static_cast<float>(eps);
  bind("q", q, q_weight, std::get<0>(out), p.q);
  if (k) bind("k", *k, k_weight, std::get<1>(out), p.k);
  const Sizes table{sizes[0], sizes[1], sizes[2], sizes[3] / 2};
  read("cos", cos, table, &p.cos);
  read("sin", sin, table, &p.sin);
  check("wide_norm_rope", rowwise::wide_norm_rope(p, device.stream()));
  return out;
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(wide_norm_rope,
                "(Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor cos, Tensor sin, "
                "float eps, bool interleaved) -> (Tensor, Tensor)"),
};

}  // namespace
}  // namespace ltx::bindings
