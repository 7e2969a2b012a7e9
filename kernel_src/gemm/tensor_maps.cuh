// What the kernels that load by TMA know of their tensors.
#pragma once

#include "gemm/tiles.h"
#include "host/tensor_map.cuh"

namespace ltx::gemm {

struct TensorMaps {
  CUtensorMap x, weights[kMaxProjections], outputs[kMaxProjections], gate, residual;
};

struct DgradMaps : TensorMaps {
  CUtensorMap grads[kMaxProjections];  // in x's place
};

template <class P>
using MapsFor = std::conditional_t<kIsDgrad<P>, DgradMaps, TensorMaps>;

inline Status make_matrix_map(CUtensorMap* map, const Matrix& matrix, int rows, int columns, Box box) {
  return make_tensor_map(map, {matrix.data, {columns, rows, 1, 1}, {matrix.stride, 0, 0}}, box);
}

// Only such a gate comes by TMA.
constexpr bool has_per_row_gate(const Params& p) {
  return p.gate && p.rows_per_gate == 1;
}

// The rows that one load or store moves. Gate and residual go as the outputs do; with zero, none by TMA.
struct Boxes {
  Box x, weights, outputs;
};

template <class P>
Status make_maps(TensorMaps* maps, const P& p, Boxes boxes) {
  Status status;
  const auto map = [&](CUtensorMap* to, const Matrix& from, int rows, int columns, Box box) {
    if (status.ok() && box.rows > 0) status = make_matrix_map(to, from, rows, columns, box);
  };
  map(&maps->x, p.x, p.m, p.k, boxes.x);
  for (int i = 0; i < p.count; ++i) {
    const Projection& each = p.projections[i];
    const int columns = each.n >> has_fp8_output(p);
    map(&maps->weights[i], each.weight, each.n, p.k, boxes.weights);
    if (i < outputs_of(p)) map(&maps->outputs[i], {each.out, columns}, p.m, columns, boxes.outputs);
  }
  if (has_per_row_gate(p)) map(&maps->gate, p.gate, p.m, p.projections[0].n, boxes.outputs);
  if (p.residual) map(&maps->residual, p.residual, p.m, p.projections[0].n, boxes.outputs);
  return status;
}

inline Status make_maps(DgradMaps* maps, const DgradParams& p, Boxes boxes) {
  const int width = p.projections[0].n;
  Status status = make_matrix_map(maps->outputs, {p.projections[0].out, width}, p.m, width, boxes.outputs);
  for (int i = 0; i < p.layer_count && status.ok(); ++i) {
    const auto& [grad, weight, n] = p.layers[i];
    status = make_matrix_map(&maps->grads[i], grad, p.m, n, boxes.x);
    if (status.ok()) status = make_matrix_map(&maps->weights[i], weight, n, width, kTileK);
  }
  return status;
}

}  // namespace ltx::gemm
