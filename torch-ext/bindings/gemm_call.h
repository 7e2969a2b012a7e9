#pragma once

#include "bindings/tensor.h"
#include "gemm/api.h"

#pragma GCC visibility push(hidden)
namespace ltx::bindings {

inline bool is_e4m3(const Tensor& tensor) {
  return tensor.scalar_type() == torch::headeronly::ScalarType::Float8_e4m3fn;
}

// A linear layer among an op's arguments.
struct Layer {
  const char* weight_name;
  const Tensor& weight;
  const char* bias_name;
  const OptionalTensor& bias;
  const OptionalTensor* scales = nullptr;  // of a weight in 8 bits beside a 16-bit x, as only decoding has
};

// Gathers a launch, and keeps alive the copies made of inputs that the kernels cannot read in place.
class GemmCall {
 public:
  // x and the weights have the format if one is given, and all else has `dtype`.
  GemmCall(const Tensor& x, int64_t activation, std::optional<EightBit> format = std::nullopt,
           Dtype dtype = {});

  // Returns the projection's output.
  Tensor project(const Layer& layer);
  void multiply_by(const Layer& layer);
  void gate_and_add(const OptionalTensor& gate, const OptionalTensor& table, const OptionalTensor& residual);
  // After the projections. See gemm::Lora.
  void add_lora(const OptionalTensor& x, const OptionalTensor& weight, bool rounds_first = false);
  void run(int64_t arch, bool has_settled_weights = false);

 protected:
  gemm::Projection& add(const Layer& layer, std::optional<int64_t> n = std::nullopt);
  // False if the outputs are empty.
  bool has_work() const;
  void require_like_output(const char* name, const Tensor& tensor) const;
  // `tensor` broadcast to `sizes`, in rows that are aligned if their width allows.
  gemm::Matrix matrix_of(const char* name, const Tensor& tensor, const Sizes& sizes);

  const DeviceScope device_;
  const Tensor& x_;
  Sizes sizes_;  // of x, then of the latest output
  gemm::DecodeParams p_;

 private:
  gemm::Matrix operand_of(const char* name, const Tensor& tensor);
  gemm::Matrix eight_bit_operand_of(const char* name, const Tensor& tensor, EightBit format) const;
  gemm::Matrix weight_of(const Layer& layer);
  const void* copy_of(const char* name, const Tensor& tensor, const Sizes& sizes);

  const std::optional<EightBit> format_;
  const bool is_scaled_ = format_.has_value();
  std::vector<Tensor> copies_;
};

}  // namespace ltx::bindings
#pragma GCC visibility pop
