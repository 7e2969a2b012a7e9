// Neighbourhood attention over a (t, h, w) grid of tokens. A query sees a box of keys that is centred on it,
// and shifted inward at the borders.
#pragma once

#include "attention/api.h"

namespace ltx::attention {

constexpr int kNeighborhoodHeadDim = 64;
constexpr int kMaxBoxWidth = 11;

struct Point {
  int t, h, w;
};

// q, k and v are contiguous and of one shape, and the scale is positive. There is no mask, length, window,
// cap or log-sum-exp.
struct NeighborhoodParams : Params {
  Point grid, box;  // the box is no larger than the grid
};

Status forward(const NeighborhoodParams& params, const DeviceFacts& device, Stream stream);

}  // namespace ltx::attention
