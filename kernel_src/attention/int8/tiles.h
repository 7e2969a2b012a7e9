// The tile sizes of attention in 8 bits, for the plan and the kernels alike.
#pragma once

#include "attention/int8/api.h"
#include "attention/tiles.h"

namespace ltx::attention {

constexpr int tile_bytes(int head_dim, bool has_values) {
  return (1 + has_values) * kInt8BlockN * head_dim;
}

template <int D>
struct Int8WgmmaTiles {
  static constexpr int kHeadDim = D;
  static constexpr int kWarpgroups = D == 64 ? 3 : 2;  // consumers, of 64 queries each
  static constexpr int kStages = D == 64 ? 6 : 4;
  static constexpr int kOnesRows = 8;  // below V^T, whose products are the row sums
  static constexpr int kBarrierBytes = 128;
  static constexpr int kSharedBytes =
      kStages * (tile_bytes(D, true) + kOnesRows * kInt8BlockN) + kBarrierBytes;
};

template <int D>
struct Int8MmaTiles : MmaTiles<D> {
  using Base = MmaTiles<D>;
  static constexpr int kStepN = 64;  // the keys of a softmax step
  static constexpr int kSharedBytes = D * (Base::kWarps * Base::kRowTiles * kWarpRows + 6 * Base::kBlockN);
};

template <class Body>
auto dispatch_int8_head_dim(int head_dim, Body body) {
  return head_dim == 64 ? body(std::integral_constant<int, 64>{}) : body(std::integral_constant<int, 128>{});
}

}  // namespace ltx::attention
