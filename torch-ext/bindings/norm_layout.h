#pragma once

#include "bindings/row_layout.h"

namespace ltx::bindings {

struct NormInputs {
  OptionalTensor residual, gate, gate_table, weight, bias, scale, scale_table, shift, shift_table;
};

// Fills in the shape and the inputs. The result must outlive the launch.
inline RowLayout describe_norm(const DeviceScope& device, const Sizes& sizes, const Tensor& x,
                               const NormInputs& in, rowwise::NormParams* p) {
  RowLayout layout(device, sizes, RowLayout::Width::kLastDimension,
                   {{"x", x, &p->x},
                    {"residual", in.residual, &p->residual},
                    {"gate", in.gate, &p->gate},
                    {"scale", in.scale, &p->scale},
                    {"shift", in.shift, &p->shift}});
  const Sizes one_row{sizes.back()};
  describe(device, one_row, {"weight", in.weight, &p->weight});
  describe(device, one_row, {"bias", in.bias, &p->bias});
  describe(device, one_row, {"gate_table", in.gate_table, &p->gate_table});
  describe(device, one_row, {"scale_table", in.scale_table, &p->scale_table});
  describe(device, one_row, {"shift_table", in.shift_table, &p->shift_table});
  p->shape = layout.shape();
  return layout;
}

}  // namespace ltx::bindings
