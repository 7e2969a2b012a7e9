#include "bindings/row_layout.h"

#include <algorithm>

namespace ltx::bindings {
namespace {

using rowwise::kRowDims;

// `strides` ends with the column stride.
void fill_operand(const RowInput& input, const Tensor& tensor, const Sizes& strides) {
  rowwise::Operand& operand = *input.operand;
  operand.data = tensor.const_data_ptr();
  operand.dtype = dtype_of(input.name, tensor);
  const auto in_bytes = [&](int64_t stride) { return stride * size_of(operand.dtype); };
  operand.column_stride = in_bytes(strides.back());
  std::transform(strides.begin(), strides.end() - 1, operand.row_strides + kRowDims + 1 - strides.size(),
                 in_bytes);
}

// Drops dimensions of one element, and joins neighbours that every input steps through evenly.
void merge_dimensions(Sizes& sizes, std::vector<Sizes>& strides, bool keep_last) {
  for (size_t inner = sizes.size() - (keep_last ? 2 : 1); inner > 0 && inner < sizes.size(); --inner) {
    const size_t outer = inner - 1;
    const auto steps_evenly = [&](const Sizes& each) { return each[outer] == each[inner] * sizes[inner]; };
    if (sizes[outer] > 1 && sizes[inner] > 1 && !std::all_of(strides.begin(), strides.end(), steps_evenly)) {
      continue;
    }
    const size_t unused = sizes[inner] == 1 ? inner : outer;
    for (Sizes& each : strides) each.erase(each.begin() + unused);
    sizes[outer] *= sizes[inner];
    sizes.erase(sizes.begin() + inner);
  }
}

}  // namespace

RowLayout::RowLayout(const DeviceScope& device, const Sizes& full_sizes, Width width,
                     std::initializer_list<RowInput> inputs) {
  std::vector<const RowInput*> given;
  for (const RowInput& input : inputs) {
    if (input.tensor == nullptr) continue;
    device.require_here(input.name, *input.tensor);
    given.push_back(&input);
  }
  const auto tensor = [&](size_t i) -> const Tensor& {
    return copies_.empty() ? *given[i]->tensor : copies_[i];
  };

  Sizes sizes;
  std::vector<Sizes> strides(given.size());
  const auto merge = [&] {
    sizes = full_sizes.empty() ? Sizes{1} : full_sizes;
    for (size_t i = 0; i < given.size(); ++i)
      strides[i] = broadcast_strides(given[i]->name, tensor(i), sizes);
    merge_dimensions(sizes, strides, width == Width::kLastDimension);
  };
  merge();
  if (sizes.size() > kRowDims + 1) {
    for (const RowInput* input : given)
      copies_.push_back(contiguous_copy(input->name, *input->tensor, full_sizes));
    merge();
  }

  shape_.width = sizes.back();
  std::copy_backward(sizes.begin(), sizes.end() - 1, shape_.sizes + kRowDims);
  for (size_t i = 0; i < given.size(); ++i) fill_operand(*given[i], tensor(i), strides[i]);
}

void describe(const DeviceScope& device, const Sizes& sizes, const RowInput& input) {
  if (input.tensor == nullptr) return;
  device.require_here(input.name, *input.tensor);
  fill_operand(input, *input.tensor, broadcast_strides(input.name, *input.tensor, sizes));
}

}  // namespace ltx::bindings
