// Copies matrices into the dtype and the places in which a GEMM wants them, many in one launch.
#include "device/fp8.cuh"
#include "device/integer.cuh"
#include "host/launch.cuh"
#include "ptx/pdl.cuh"
#include "rowwise/api.h"

namespace ltx::rowwise {
namespace {

constexpr int kThreads = 256, kLanes = 8, kLoadsInFlight = 4;
constexpr uint32_t kBlockElements = kThreads * kLanes * kLoadsInFlight;

struct Layout {
  uint32_t first_blocks[kMaxPieces + 1] = {};
  Divisor<uint32_t> columns[kMaxPieces];
  bool has_vectors[kMaxPieces] = {};
};

// The block's share of a piece, N elements to an access.
template <class To, class From, int N>
__device__ __forceinline__ void convert_share(const Piece& piece, const Divisor<uint32_t>& columns,
                                              uint32_t block) {
  const uint32_t elements = piece.rows * piece.columns;
  const float scale = piece.device_scale ? piece.scale * *piece.device_scale : piece.scale;
#pragma unroll 1
  for (int pass = 0; pass < kLanes / N; ++pass) {
    const uint32_t first = block * kBlockElements + (pass * kLoadsInFlight * kThreads + threadIdx.x) * N;
    Packed<From, N> loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t at = first + i * kThreads * N;
      if (piece.from && at < elements) loaded[i] = load<From, N>(static_cast<const From*>(piece.from) + at);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const uint32_t at = first + i * kThreads * N;
      const auto [row, column] = divide(at, columns);
      if (at < elements) {
        store(
            static_cast<To*>(piece.to) + row * piece.to_stride + column,
            pack<To>(loaded[i].floats() * (piece.row_scales.data ? scale_of(piece.row_scales, row) : scale)));
      }
    }
  }
}

template <class To>
__global__ __launch_bounds__(kThreads) void convert_pieces(const __grid_constant__ ConvertParams p,
                                                           const __grid_constant__ Layout layout) {
  int index = 0;
  while (blockIdx.x >= layout.first_blocks[index + 1]) ++index;
  const Piece& piece = p.pieces[index];
  const auto convert_from = [&](auto element) {
    using From = decltype(element);
    const uint32_t block = blockIdx.x - layout.first_blocks[index];
    if (layout.has_vectors[index])
      return convert_share<To, From, kLanes>(piece, layout.columns[index], block);
    convert_share<To, From, 1>(piece, layout.columns[index], block);
  };
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  switch (piece.format) {
    case Format::kFloat16: return convert_from(__half{});
    case Format::kBFloat16: return convert_from(__nv_bfloat16{});
    case Format::kFloat32: return convert_from(float{});
    case Format::kE4M3: return convert_from(E4M3{});
    case Format::kE5M2: return convert_from(E5M2{});
    case Format::kInt8: return convert_from(int8_t{});
  }
}

}  // namespace

Status convert(const ConvertParams& p, Stream stream) {
  Layout layout;
  for (int i = 0; i < p.count; ++i) {
    const Piece& piece = p.pieces[i];
    const uintptr_t addresses =
        reinterpret_cast<uintptr_t>(piece.from) | reinterpret_cast<uintptr_t>(piece.to);
    layout.first_blocks[i + 1] =
        layout.first_blocks[i] + ceil_div(piece.rows * piece.columns, kBlockElements);
    layout.columns[i] = Divisor<uint32_t>(piece.columns);
    layout.has_vectors[i] = addresses % kVectorBytes == 0 && (piece.columns | piece.to_stride) % kLanes == 0;
  }
  const LaunchShape shape{dim3(layout.first_blocks[p.count]), dim3(kThreads)};
  return dispatch_dtype(p.dtype, [&](auto element) {
    return launch<convert_pieces<decltype(element)>>(shape, stream, p, layout);
  });
}

}  // namespace ltx::rowwise
