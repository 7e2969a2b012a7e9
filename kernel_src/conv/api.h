// Launchers of the kernels that stand between convolutions. Outputs are contiguous; all tensors of a launch
// have one dtype, and no size is zero.
#pragma once

#include <cstdint>

#include "host/dtype.h"
#include "host/status.h"

namespace ltx::conv {

constexpr int kChannelMultiple = vector_lanes(Dtype::kFloat16);  // whole vectors in every dtype
constexpr int kMaxChannels = 2048;
constexpr int kMaxTaps = 27;

// [sample, frame, height, width, channel], with dense frames on 16-byte boundaries. Strides are in
// elements, and zero where it is broadcast. An absent input has no data.
struct Video {
  const void* data = nullptr;
  int64_t batch_stride = 0, frame_stride = 0;

  constexpr explicit operator bool() const { return data != nullptr; }
};

// x + bias + residual: a convolution's output, and what has yet to be added to it.
struct VideoSum {
  Dtype dtype = Dtype::kFloat32;
  int64_t samples = 0, frames = 0, height = 0, width = 0, channels = 0;  // channels fill whole vectors
  Video x, bias, residual;                                               // the bias is one pixel
};

// out = the sum, or silu(rmsnorm(sum) * weight * (1 + scale) + shift) over each pixel's channels, with its
// first frame repeated `before` more times and its last `after`.
struct PadParams : VideoSum {
  bool normalized = false;
  float eps = 0.0f;
  Video weight, scale, shift;  // one pixel a sample
  int before = 0, after = 0;
  void* sum = nullptr;  // optional
  void* out = nullptr;
};

Status pad_frames(const PadParams& params, Stream stream);

// A video with gaps between its pixels, such as the first channels of a wider one.
struct Pixels : Video {
  int64_t pixel_stride = 0;
};

// The values of `PadParams`, in a video of another shape.
struct GatherParams {
  Dtype dtype = Dtype::kFloat32;
  int64_t samples = 0, frames = 0, height = 0, width = 0, channels = 0;  // of x
  Pixels x, residual;
  Video bias, weight, scale, shift;
  bool normalized = false;
  float eps = 0.0f;

  int before = 0, after = 0;
  bool repeats_first = true;  // if not, the frames before are zeros and then the history
  Pixels history;
  int history_frames = 0;

  int border = 0;            // 1 reflects a pixel around each frame, which must be at least 2 x 2
  int zoom = 0;              // 1 repeats each pixel 2 x 2 times
  int64_t out_channels = 0;  // those past x's are zeros

  void* sum = nullptr;   // optional, and not with a zoom
  void* tail = nullptr;  // the last frames of `out` once more, with x's channels
  int tail_frames = 0;
  void* out = nullptr;

  int64_t out_frames() const { return before + frames + after; }
  int64_t out_height() const { return (height << zoom) + 2 * border; }
  int64_t out_width() const { return (width << zoom) + 2 * border; }
};

Status gather_pixels(const GatherParams& params, Stream stream);

// Channel 8c + 4t + 2h + w of a pixel of the sum becomes channel c of pixel (t, h, w) of a 2 x 2 x 2 block;
// the first frame of the result is dropped. The residual's channels repeat to fill x's.
struct DepthToSpaceParams : VideoSum {
  int64_t residual_channels = 1;  // a multiple of a vector; x's are a multiple of eight vectors
  void* out = nullptr;
};

Status depth_to_space(const DepthToSpaceParams& params, Stream stream);

// [filters, channels, taps] to [filters, taps, channels]. The channels fill whole vectors.
struct FilterParams {
  Dtype dtype = Dtype::kFloat32;
  int64_t filters = 0, channels = 0, taps = 0;
  const void* weight = nullptr;
  void* out = nullptr;
};

Status transpose_filters(const FilterParams& params, Stream stream);

// out = groupnorm(x + offset) * weight + bias, then SiLU if asked. All are contiguous; x is
// [samples, channels, pixels], and the optional offset [samples, channels].
struct GroupNormParams {
  Dtype dtype = Dtype::kFloat32;
  int64_t samples = 0, channels = 0, pixels = 0, groups = 0;
  const void *x = nullptr, *offset = nullptr, *weight = nullptr, *bias = nullptr;
  float eps = 0.0f;
  bool silu = false;
  float* workspace = nullptr;
  void* out = nullptr;
};

int64_t workspace_floats(const GroupNormParams& params);
Status group_norm(const GroupNormParams& params, Stream stream);

}  // namespace ltx::conv
