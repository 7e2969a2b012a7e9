#pragma once

#include "bindings/row_layout.h"

#pragma GCC visibility push(hidden)
namespace ltx::bindings {

// What a norm may take beside x.
struct NormInputs {
  OptionalTensor residual, gate, gate_table, weight, bias, scale, scale_table, shift, shift_table;

  // Fills in the shape and the inputs of `p`, for an x that is not empty. Keep the result until the launch.
  RowLayout describe_with(const DeviceScope& device, const Tensor& x, rowwise::NormParams& p) const {
    const Sizes sizes = sizes_of(x), one_row{sizes.back()};
    RowLayout layout(device, sizes, RowLayout::Width::kLastDimension,
                     {{"x", x, &p.x},
                      {"residual", residual, &p.residual},
                      {"gate", gate, &p.gate},
                      {"scale", scale, &p.scale},
                      {"shift", shift, &p.shift}});
    describe(device, one_row, {"weight", weight, &p.weight});
    describe(device, one_row, {"bias", bias, &p.bias});
    describe(device, one_row, {"gate_table", gate_table, &p.gate_table});
    describe(device, one_row, {"scale_table", scale_table, &p.scale_table});
    describe(device, one_row, {"shift_table", shift_table, &p.shift_table});
    p.shape = layout.shape();
    return layout;
  }
};

}  // namespace ltx::bindings
#pragma GCC visibility pop
