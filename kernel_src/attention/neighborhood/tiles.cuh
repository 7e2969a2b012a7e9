// Queries and keys are tiled in 3D, so that most of the keys that are loaded count.
//
// A tile of queries is a few frames of 4 x 6. Their boxes then span 14 x 16 keys of a frame at most, and a
// tile of keys is 7 x 16 of one frame. A warp's 16 queries lie in one or two frames, and it skips those that
// they do not see.
#pragma once

#include "attention/neighborhood/api.h"
#include "attention/softmax.cuh"
#include "attention/tile_scheduler.cuh"
#include "attention/tiles.h"

namespace ltx::attention {

constexpr int kQueryH = 4, kQueryW = 6, kFrameQueries = kQueryH * kQueryW;
constexpr int kKeyH = 7, kKeyW = 16, kTileKeys = kKeyH * kKeyW;
static_assert(kQueryW + kMaxBoxWidth - 1 == kKeyW);

// Of the query nearest to this place, which may lie outside the grid.
__device__ __forceinline__ Point box_start(const NeighborhoodParams& p, Point query) {
  const auto start = [](int at, int box, int size) { return min(max(at - box / 2, 0), size - box); };
  return {start(query.t, p.box.t, p.grid.t), start(query.h, p.box.h, p.grid.h),
          start(query.w, p.box.w, p.grid.w)};
}

__device__ __forceinline__ Point nearest_in_grid(const NeighborhoodParams& p, Point at) {
  return {min(at.t, p.grid.t - 1), min(at.h, p.grid.h - 1), min(at.w, p.grid.w - 1)};
}

__device__ __forceinline__ int token_at(const NeighborhoodParams& p, Point at) {
  return (at.t * p.grid.h + at.h) * p.grid.w + at.w;
}

// A tile of queries. Its tiles of keys are numbered frame by frame.
struct NeighborhoodWork {
  int sample, head;
  Point first_query, first_key;
  int tiles_per_frame;

  __device__ __forceinline__ Point query(uint32_t row) const {
    return {first_query.t + static_cast<int>(row / kFrameQueries),
            first_query.h + static_cast<int>(row / kQueryW % kQueryH),
            first_query.w + static_cast<int>(row % kQueryW)};
  }

  // Those that these rows see: none, if they lie past the last frame.
  __device__ __forceinline__ Range key_tiles(const NeighborhoodParams& p, int first_row, int rows) const {
    if (query(first_row).t >= p.grid.t) return {0, 0};
    const int first = box_start(p, query(first_row)).t,
              end = box_start(p, query(first_row + rows - 1)).t + p.box.t;
    return {(first - first_key.t) * tiles_per_frame, (end - first_key.t) * tiles_per_frame};
  }

  __device__ __forceinline__ void advance(Point& keys) const {
    keys.h += kKeyH;
    if (keys.h == first_key.h + tiles_per_frame * kKeyH) keys.h = first_key.h, ++keys.t;
  }
};

// The heads come last, so the tiles in flight are a patch of one head whose keys share L2.
class NeighborhoodScheduler {
 public:
  NeighborhoodScheduler(const NeighborhoodParams& p, int frames)
      : frames_(frames),
        along_w_(ceil_div(p.grid.w, kQueryW)),
        along_h_(ceil_div(p.grid.h, kQueryH)),
        along_t_(ceil_div(p.grid.t, frames)),
        heads_(p.heads),
        tiles_(along_w_.value * along_h_.value * along_t_.value * p.heads * p.batch) {}

  __host__ __device__ uint32_t tiles() const { return tiles_; }

  __device__ __forceinline__ NeighborhoodWork work(const NeighborhoodParams& p, uint32_t tile) const {
    const auto [strip, w] = divide(tile, along_w_);
    const auto [slab, h] = divide(strip, along_h_);
    const auto [volume, t] = divide(slab, along_t_);
    const auto [sample, head] = divide(volume, heads_);
    const Point query{static_cast<int>(t * frames_), static_cast<int>(h * kQueryH),
                      static_cast<int>(w * kQueryW)};
    const Point key = box_start(p, query);
    const int rows = box_start(p, {0, query.h + kQueryH - 1, 0}).h + p.box.h - key.h;
    return {static_cast<int>(sample), static_cast<int>(head), query, key, ceil_div(rows, kKeyH)};
  }

 private:
  int frames_;
  Divisor<uint32_t> along_w_, along_h_, along_t_, heads_;
  uint32_t tiles_;
};

// A warp's 16 queries from their scores to their store. Scores lie as mask.cuh says.
template <class T, bool kLazyMax>
class NeighborhoodRows {
 public:
  static constexpr int D = kNeighborhoodHeadDim;

  float out[1][D / 2] = {};
  const Range tiles;

  __device__ __forceinline__ NeighborhoodRows(const NeighborhoodParams& p, const NeighborhoodWork& work,
                                              int warp)
      : tiles(work.key_tiles(p, warp * kWarpRows, kWarpRows)), p(p) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      starts[row] = box_start(p, work.query(warp * kWarpRows + thread_first_row() + 8 * row));
      const uint32_t seen =
          ((1u << p.box.w) - 1) << (starts[row].w - work.first_key.w) >> thread_first_column();
      columns_seen[row] = ((seen & 3) | (seen >> 6 & 12)) * 0x1111111;
    }
  }

  // From the scores of the tile whose first key is given, to P.
  __device__ __forceinline__ void step(float (&scores)[kTileKeys / 2], int tile, Point keys,
                                       uint32_t (&probs)[kTileKeys / 4]) {
    const auto rows_below = [&](int h) { return (1u << 4 * min(max(h - keys.h, 0), kKeyH)) - 1; };
    uint32_t seen[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const bool sees_frame = static_cast<uint32_t>(keys.t - starts[row].t) < p.box.t;
      seen[row] = sees_frame
                      ? columns_seen[row] & rows_below(starts[row].h + p.box.h) & ~rows_below(starts[row].h)
                      : 0;
    }
#pragma unroll
    for (int i = 0; i < kTileKeys / 2; ++i) {
      if (!(seen[row_of(i)] >> (i / 4 * 2 + i % 2) & 1)) scores[i] = -INFINITY;
    }
    const ScoreScale scale(p, false);
    if (!kLazyMax || tile == tiles.begin || !softmax.try_lazy_step(scores, scale, probs))
      softmax.step(scores, scale, probs).apply(out[0]);
  }

  __device__ __forceinline__ void store(const NeighborhoodWork& work, int warp) {
    softmax.finalize().apply(out[0]);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const Point own = work.query(warp * kWarpRows + thread_first_row() + 8 * row);
      if (own.t >= p.grid.t || own.h >= p.grid.h || own.w >= p.grid.w) continue;
      T* to = static_cast<T*>(p.out) + output_row(p, work.sample, token_at(p, own), work.head) * D +
              thread_first_column();
#pragma unroll
      for (int i = 2 * row; i < D / 2; i += 4)
        *reinterpret_cast<uint32_t*>(to + column_of(i)) = pack_pair<T>(out[0][i], out[0][i + 1]);
    }
  }

 private:
  const NeighborhoodParams& p;
  Softmax<T> softmax;
  Point starts[2];
  uint32_t columns_seen[2];  // a bit for each of the thread's four keys in each row of a tile
};

}  // namespace ltx::attention
