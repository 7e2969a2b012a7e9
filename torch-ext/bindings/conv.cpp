// The ops between convolutions.
#include "bindings/library.h"
#include "bindings/tensor.h"
#include "conv/api.h"

namespace ltx::bindings {
namespace {

#if defined(CUDA_KERNEL)
constexpr int kMaxPadding = 1 << 16;

// An op's inputs as the kernels read them. It must outlive the launch: it owns the copies made of those that
// cannot be read in place.
class Inputs {
 public:
  Inputs(const char* name, const Tensor& first) : device_(name, first), dtype_(dtype_of(name, first)) {}

  Dtype dtype() const { return dtype_; }
  Stream stream() const { return device_.stream(); }

  const void* contiguous(const char* name, const OptionalTensor& tensor, const Sizes& sizes) {
    return tensor ? place(name, *tensor, sizes, 0, size_of(dtype_)).data : nullptr;
  }

  const void* aligned(const char* name, const Tensor& tensor, const Sizes& sizes) {
    return place(name, tensor, sizes, 0, kVectorBytes).data;
  }

  conv::Video video(const char* name, const OptionalTensor& tensor, const Sizes& sizes) {
    if (!tensor) return {};
    const Placed placed = place(name, *tensor, sizes, 2, kVectorBytes);
    return {placed.data, placed.strides[0], placed.strides[1]};
  }

  conv::Pixels pixels(const char* name, const OptionalTensor& tensor, const Sizes& sizes) {
    if (!tensor) return {};
    const Sizes given = broadcast_strides(name, *tensor, sizes);
    const bool is_even = sizes[2] == 1 || sizes[3] == 1 || given[2] == sizes[3] * given[3];
    const Placed placed = place(name, *tensor, sizes, is_even ? 4 : 2, kVectorBytes);
    return {{placed.data, placed.strides[0], placed.strides[1]}, placed.strides[sizes[3] == 1 ? 2 : 3]};
  }

 private:
  struct Placed {
    const void* data;
    Sizes strides;
  };

  // Broadcast to `sizes`, and dense from dimension `first_dense` on.
  Placed place(const char* name, const Tensor& tensor, const Sizes& sizes, size_t first_dense,
               int alignment) {
    device_.require_here(name, tensor);
    require(dtype_of(name, tensor) == dtype_, name, "must have the first input's dtype");
    const Sizes strides = broadcast_strides(name, tensor, sizes);
    bool fits = reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % alignment == 0;
    int64_t dense = 1;
    for (size_t dim = sizes.size(); dim-- > 0; dense *= sizes[dim]) {
      fits &= dim < first_dense ? strides[dim] * size_of(dtype_) % alignment == 0
                                : sizes[dim] == 1 || strides[dim] == dense;
    }
    if (fits) return {tensor.const_data_ptr(), strides};
    const Tensor& copy = copies_.emplace_back(contiguous_copy(name, tensor, sizes));
    return {copy.const_data_ptr(), broadcast_strides(name, copy, sizes)};
  }

  const DeviceScope device_;
  const Dtype dtype_;
  std::vector<Tensor> copies_;
};

Sizes video_sizes(const Tensor& x, int channel_multiple) {
  const Sizes sizes = sizes_of(x);
  require(sizes.size() == 5 && sizes[1] > 0, "x", "must be [B, T, H, W, C], with at least one frame");
  require(sizes[4] % channel_multiple == 0, "x", "needs a multiple of ", channel_multiple, " channels");
  return sizes;
}

int padding(const char* name, int64_t frames) {
  require(frames >= 0 && frames < kMaxPadding, name, "is out of range");
  return frames;
}

// Returns x's sizes.
Sizes describe(Inputs& inputs, const Tensor& x, const OptionalTensor& bias, int channel_multiple,
               conv::VideoSum* p) {
  const Sizes sizes = video_sizes(x, channel_multiple);
  *p = {inputs.dtype(), sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]};
  p->x = inputs.video("x", x, sizes);
  p->bias = inputs.video("bias", bias, {1, 1, p->channels});
  return sizes;
}

Tensor pad(Inputs& inputs, const Tensor& x, const OptionalTensor& residual, int64_t before, int64_t after,
           conv::PadParams* p) {
  require(p->channels <= conv::kMaxChannels, "x", "has too many channels");
  p->residual = inputs.video("residual", residual, sizes_of(x));
  p->before = padding("before", before);
  p->after = padding("after", after);
  Tensor out = allocate(x, {p->samples, before + p->frames + after, p->height, p->width, p->channels});
  p->out = out.mutable_data_ptr();
  if (out.numel()) check("pad_frames", conv::pad_frames(*p, inputs.stream()));
  return out;
}

Tensor pad_frames(const Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual, int64_t before,
                  int64_t after) {
  Inputs inputs("x", x);
  conv::PadParams p;
  describe(inputs, x, bias, conv::kChannelMultiple, &p);
  return pad(inputs, x, residual, before, after, &p);
}

TensorPair norm_pad_frames(const Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual,
                           const OptionalTensor& weight, const OptionalTensor& scale,
                           const OptionalTensor& shift, double eps, int64_t before, int64_t after,
                           bool return_sum) {
  Inputs inputs("x", x);
  conv::PadParams p;
  const Sizes sizes = describe(inputs, x, bias, conv::kChannelMultiple, &p);
  p.normalized = true;
  p.eps = eps;
  p.weight = inputs.video("weight", weight, {1, 1, p.channels});
  p.scale = inputs.video("scale", scale, {p.samples, 1, 1, 1, p.channels});
  p.shift = inputs.video("shift", shift, {p.samples, 1, 1, 1, p.channels});
  Tensor sum = allocate(x, return_sum ? sizes : Sizes{0});
  if (return_sum) p.sum = sum.mutable_data_ptr();
  return {pad(inputs, x, residual, before, after, &p), sum};
}

conv::GatherParams gathering(Inputs& inputs, const Tensor& x, const OptionalTensor& bias,
                             const OptionalTensor& residual) {
  const Sizes sizes = video_sizes(x, conv::kChannelMultiple);
  require(sizes[4] <= conv::kMaxChannels, "x", "has too many channels");
  conv::GatherParams p{inputs.dtype(), sizes[0], sizes[1], sizes[2], sizes[3], sizes[4]};
  p.x = inputs.pixels("x", x, sizes);
  p.residual = inputs.pixels("residual", residual, sizes);
  p.bias = inputs.video("bias", bias, {1, 1, p.channels});
  p.out_channels = p.channels;
  return p;
}

// Returns the result, and the sum or an empty tensor.
TensorPair gather(const char* op, Inputs& inputs, const Tensor& x, bool return_sum, conv::GatherParams p) {
  Tensor out = allocate(x, {p.samples, p.out_frames(), p.out_height(), p.out_width(), p.out_channels});
  Tensor sum = allocate(x, return_sum ? sizes_of(x) : Sizes{0});
  p.out = out.mutable_data_ptr();
  if (return_sum) p.sum = sum.mutable_data_ptr();
  if (out.numel()) check(op, conv::gather_pixels(p, inputs.stream()));
  return {out, sum};
}

TensorPair reflect_pad(const Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual,
                       const OptionalTensor& weight, const OptionalTensor& scale, const OptionalTensor& shift,
                       double eps, bool normalized, int64_t before, int64_t after, bool return_sum) {
  Inputs inputs("x", x);
  conv::GatherParams p = gathering(inputs, x, bias, residual);
  require(p.height > 1 && p.width > 1, "x", "must have frames of at least 2 x 2 pixels");
  p.weight = inputs.video("weight", weight, {1, 1, p.channels});
  p.scale = inputs.video("scale", scale, {p.samples, 1, 1, 1, p.channels});
  p.shift = inputs.video("shift", shift, {p.samples, 1, 1, 1, p.channels});
  p.eps = eps;
  p.normalized = normalized;
  p.before = padding("before", before);
  p.after = padding("after", after);
  p.border = 1;
  return gather("reflect_pad", inputs, x, return_sum, p);
}

std::tuple<Tensor, Tensor, Tensor> prepend_frames(const Tensor& x, const OptionalTensor& bias,
                                                  const OptionalTensor& residual,
                                                  const OptionalTensor& history, const OptionalTensor& weight,
                                                  double eps, bool normalized, int64_t before,
                                                  int64_t tail_frames, int64_t channels, bool return_sum) {
  Inputs inputs("x", x);
  conv::GatherParams p = gathering(inputs, x, bias, residual);
  require(p.channels > 0, "x", "must have a channel");
  p.weight = inputs.video("weight", weight, {1, 1, p.channels});
  p.eps = eps;
  p.normalized = normalized;
  p.before = padding("before", before);
  p.repeats_first = false;
  Sizes sizes = sizes_of(x);
  if (history) {
    require(history->dim() == 5 && sizes_of(*history)[1] <= before, "history",
            "must be a video that fits in the frames before");
    p.history_frames = sizes[1] = sizes_of(*history)[1];
    p.history = inputs.pixels("history", history, sizes);
  }
  require(channels >= p.channels && channels <= conv::kMaxChannels && channels % conv::kChannelMultiple == 0,
          "channels", "must be a multiple of ", conv::kChannelMultiple, ", from x's up to ",
          conv::kMaxChannels);
  p.out_channels = channels;
  require(tail_frames <= p.out_frames(), "tail_frames", "is out of range");
  sizes[1] = p.tail_frames = padding("tail_frames", tail_frames);
  Tensor tail = allocate(x, sizes);
  p.tail = tail.mutable_data_ptr();
  const auto [out, sum] = gather("prepend_frames", inputs, x, return_sum, p);
  return {out, sum, tail};
}

Tensor double_pixels(const Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual) {
  Inputs inputs("x", x);
  conv::GatherParams p = gathering(inputs, x, bias, residual);
  p.zoom = 1;
  return std::get<0>(gather("double_pixels", inputs, x, false, p));
}

Tensor depth_to_space(const Tensor& x, const OptionalTensor& bias, const OptionalTensor& residual) {
  Inputs inputs("x", x);
  conv::DepthToSpaceParams p;
  Sizes sizes = describe(inputs, x, bias, 8 * conv::kChannelMultiple, &p);
  if (residual) {
    p.residual_channels = sizes[4] = residual->dim() ? sizes_of(*residual).back() : 0;
    require(sizes[4] > 0 && sizes[4] % conv::kChannelMultiple == 0 && p.channels % sizes[4] == 0, "residual",
            "needs a multiple of ", conv::kChannelMultiple, " channels, in a number that divides x's");
    p.residual = inputs.video("residual", residual, sizes);
  }
  Tensor out = allocate(x, {p.samples, 2 * p.frames - 1, 2 * p.height, 2 * p.width, p.channels / 8});
  p.out = out.mutable_data_ptr();
  if (out.numel()) check("depth_to_space", conv::depth_to_space(p, inputs.stream()));
  return out;
}

Tensor transpose_filters(const Tensor& weight) {
  Inputs inputs("weight", weight);
  const Sizes sizes = sizes_of(weight);
  require(sizes.size() == 3 && sizes[1] % conv::kChannelMultiple == 0 && sizes[2] <= conv::kMaxTaps, "weight",
          "must be [filters, channels, taps], with a multiple of ", conv::kChannelMultiple,
          " channels and at most ", conv::kMaxTaps, " taps");
  Tensor out = allocate(weight, {sizes[0], sizes[2], sizes[1]});
  const conv::FilterParams p{
      inputs.dtype(),        sizes[0], sizes[1], sizes[2], inputs.aligned("weight", weight, sizes),
      out.mutable_data_ptr()};
  if (out.numel()) check("transpose_filters", conv::transpose_filters(p, inputs.stream()));
  return out;
}

Tensor group_norm(const Tensor& x, const OptionalTensor& offset, const OptionalTensor& weight,
                  const OptionalTensor& bias, int64_t groups, double eps, bool silu) {
  Inputs inputs("x", x);
  const Sizes sizes = sizes_of(x);
  require(sizes.size() >= 2, "x", "must be [B, C, ...]");
  require(groups > 0 && sizes[1] % groups == 0, "groups", "must divide the channels");
  Tensor out = allocate(x, sizes);
  if (out.numel() == 0) return out;

  conv::GroupNormParams p{inputs.dtype(), sizes[0], sizes[1], x.numel() / sizes[0] / sizes[1], groups};
  p.x = inputs.contiguous("x", x, sizes);
  p.offset = inputs.contiguous("offset", offset, {p.samples, p.channels});
  p.weight = inputs.contiguous("weight", weight, {p.channels});
  p.bias = inputs.contiguous("bias", bias, {p.channels});
  p.eps = eps;
  p.silu = silu;
  Tensor workspace = allocate(x, {conv::workspace_floats(p)}, Dtype::kFloat32);
  p.workspace = floats_of(workspace);
  p.out = out.mutable_data_ptr();
  check("group_norm", conv::group_norm(p, inputs.stream()));
  return out;
}
#endif

const Op kOps[] = {
    LTX_CUDA_OP(pad_frames, "(Tensor x, Tensor? bias, Tensor? residual, int before, int after) -> Tensor"),
    LTX_CUDA_OP(norm_pad_frames,
                "(Tensor x, Tensor? bias, Tensor? residual, Tensor? weight, Tensor? scale, Tensor? shift, "
                "float eps, int before, int after, bool return_sum) -> (Tensor, Tensor)"),
    LTX_CUDA_OP(reflect_pad,
                "(Tensor x, Tensor? bias, Tensor? residual, Tensor? weight, Tensor? scale, Tensor? shift, "
                "float eps, bool normalized, int before, int after, bool return_sum) -> (Tensor, Tensor)"),
    LTX_CUDA_OP(prepend_frames,
                "(Tensor x, Tensor? bias, Tensor? residual, Tensor? history, Tensor? weight, float eps, "
                "bool normalized, int before, int tail_frames, int channels, bool return_sum) "
                "-> (Tensor, Tensor, Tensor)"),
    LTX_CUDA_OP(double_pixels, "(Tensor x, Tensor? bias, Tensor? residual) -> Tensor"),
    LTX_CUDA_OP(depth_to_space, "(Tensor x, Tensor? bias, Tensor? residual) -> Tensor"),
    LTX_CUDA_OP(transpose_filters, "(Tensor weight) -> Tensor"),
    LTX_CUDA_OP(group_norm,
                "(Tensor x, Tensor? offset, Tensor? weight, Tensor? bias, int groups, float eps, "
                "bool silu) -> Tensor"),
};

}  // namespace
}  // namespace ltx::bindings
