// What the kernels that load by TMA know of their tensors.
#pragma once

#include "attention/api.h"
#include "host/tensor_map.cuh"

namespace ltx::attention {

struct TensorMaps {
  CUtensorMap q, k, v, out;
};

// The tokens that one load or store moves.
struct Boxes {
  int queries, keys, outputs;
};

inline Status make_maps(TensorMaps* maps, const Params& p, Boxes boxes) {
  const int out_dim = p.out_scales ? p.head_dim / 2 : p.head_dim;  // the map of e4m3 counts pairs
  const int64_t token_stride = int64_t{p.heads} * out_dim;
  const Heads out{p.out, p.seqlen_q * token_stride, token_stride, out_dim};

  Status status;
  const auto map = [&](CUtensorMap* to, const Heads& from, int tokens, int heads, int size, int box_rows) {
    const MappedTensor tensor{
        from.data, {size, tokens, heads, p.batch}, {from.token_stride, from.head_stride, from.batch_stride}};
    if (status.ok()) status = make_tensor_map(to, tensor, box_rows);
  };
  map(&maps->q, p.q, p.seqlen_q, p.heads, p.head_dim, boxes.queries);
  map(&maps->k, p.k, p.seqlen_k, p.kv_heads, p.head_dim, boxes.keys);
  map(&maps->v, p.v, p.seqlen_k, p.kv_heads, p.head_dim, boxes.keys);
  map(&maps->out, out, p.seqlen_q, p.heads, out_dim, boxes.outputs);
  return status;
}

}  // namespace ltx::attention
