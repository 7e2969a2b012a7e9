// Factors a strip in registers, with one sum over the team for each column.
//
// That sum takes the dot products of the column with all 32: with itself for the norm, with later ones for
// their update, and with earlier ones for T. A finished column keeps its x, and is scaled to v only at the
// end.
#pragma once

#include "qr/reflector.cuh"
#include "qr/team.cuh"

namespace ltx::qr {

// Slot 0 of the tile is the block's first square at or below the diagonal.
template <int kSlots, class Team>
class Panel {
 public:
  // `depth` is how far that square lies below the diagonal's.
  __device__ __forceinline__ Panel(Tile<kSlots>& tile, Team& team, int depth)
      : a_(tile.values), team_(team), on_diagonal_(depth == 0), row_(depth + own_row()) {}

  // Returns the tau of the lane's column, and leaves in memory().triangle what write_triangle needs.
  __device__ __forceinline__ float factor(int reflectors) {
    const ColumnScale scale = normalize();
    // Steps past the last reflector meet only zeros below the diagonal.
#pragma unroll 1
    for (int chunk = 0; 4 * chunk < reflectors; ++chunk) {
#pragma unroll
      for (int within = 0; within < 4; ++within) eliminate(chunk, within);
    }
    finish(scale.inverse);
    return own_.tau;
  }

 private:
  static constexpr int kRows = Tile<kSlots>::kRows;

  // From the lanes that answer for this thread's four columns.
  __device__ __forceinline__ static void gather(float (&to)[4], float value) {
#pragma unroll
    for (int column = 0; column < 4; ++column) to[column] = __shfl_sync(kFullWarp, value, column, 4);
  }

  __device__ __forceinline__ ColumnScale normalize() {
    float largest[4] = {}, factors[4];
#pragma unroll
    for (int i = 0; i < 4 * kRows; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(a_[i / 4][i % 4]));
    const ColumnScale scale(team_.template reduce_columns<Max>(largest, false).total);
    gather(factors, scale.factor);
#pragma unroll
    for (int i = 0; i < 4 * kRows; ++i) a_[i / 4][i % 4] *= factors[i % 4];
    return scale;
  }

  // `within` is a constant, as indices of registers must be.
  __device__ __forceinline__ void eliminate(int chunk, int within) {
    const int j = 4 * chunk + within;
    const bool has_pivot = row_ + within % 2 == j;
    if (has_pivot) team_.offer_pivot_row(a_[within % 2]);

    float x[kRows], products[4] = {};
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      x[row] = __shfl_sync(kFullWarp, a_[row][within], 4 * chunk + own_pair());
      if (row < 2 && row_ + row <= j) x[row] = 0.0f;
    }
#pragma unroll
    for (int i = 0; i < 4 * kRows; ++i) products[i % 4] = fmaf(x[i / 4], a_[i / 4][i % 4], products[i % 4]);
    const Column column = team_.template reduce_columns<Plus>(products, on_diagonal_);

    const Reflector h =
        make_reflector(__shfl_sync(kFullWarp, column.pivot, j), __shfl_sync(kFullWarp, column.total, j));
    const float weight = -h.tau * fmaf(h.scale, column.total, column.pivot);
    float multiples[4];
    gather(multiples, lane() > j ? weight * h.scale : 0.0f);
    if (lane() == j) own_ = h;
    if (warp() == 0) Team::memory().triangle[j][lane()] = lane() == j ? h.tau : weight * own_.scale;

    if (has_pivot) x[within % 2] = h.head;
#pragma unroll
    for (int i = 0; i < 4 * kRows; ++i) a_[i / 4][i % 4] = fmaf(x[i / 4], multiples[i % 4], a_[i / 4][i % 4]);
  }

  __device__ __forceinline__ void finish(float unscale) {
    float above[4], diagonal[4], below[4];
    gather(above, unscale), gather(diagonal, own_.beta * unscale), gather(below, own_.scale);
#pragma unroll
    for (int i = 0; i < 4 * kRows; ++i) {
      const int row = i / 4, column = i % 4;
      const int depth = row < 2 ? row_ + row - (4 * own_chunk() + column) : 1;
      a_[row][column] =
          depth == 0 ? diagonal[column] : a_[row][column] * (depth > 0 ? below[column] : above[column]);
    }
  }

  float (&a_)[kRows][4];
  Team& team_;
  const bool on_diagonal_;
  const int row_;  // of a_[0], counted from the diagonal's square
  Reflector own_;  // of the lane's column
};

// By warp 0, a row of T in each lane. Row j of `terms` is -tau_j V^T v_j, then tau_j.
__device__ __forceinline__ void write_triangle(const Matrices& to, float (&terms)[kWidth][kWidth + 4]) {
  __syncwarp();
  float row[kWidth];
#pragma unroll
  for (int j = 0; j < kWidth; ++j) {
    float sum = 0.0f, four[4] = {};
#pragma unroll
    for (int earlier = 0; earlier <= j; ++earlier) {
      // Rows past the last reflector were never written, and never reach one that is kept.
      if (earlier % 4 == 0) unpack(four, chunks_of(terms[j])[earlier / 4]);
      if (earlier < j) sum = fmaf(row[earlier], four[earlier % 4], sum);
    }
    row[j] = lane() == j ? four[j % 4] : sum;
  }
  const int count = lane() < to.columns ? to.rows : 0;
  float* address = to.at(0, lane());
#pragma unroll
  for (int j = 0; j < kWidth; ++j, address += to.row_stride) {
    if (j < count) *address = row[j];
  }
}

// Factors `count` slots of the stage from `first` on, with the shortest code that holds them.
template <int kSlots, class Team>
__device__ __forceinline__ float factor_staged(const Stage& stage, int first, int count, Team& team,
                                               int depth, int reflectors) {
  if constexpr (kSlots > 2) {
    if (count <= kSlots / 2) return factor_staged<kSlots / 2>(stage, first, count, team, depth, reflectors);
  }
  Tile<kSlots> tile;
  tile.load(stage, first, count);
  const float tau = Panel<kSlots, Team>(tile, team, depth).factor(reflectors);
  tile.store(stage, first, count);
  return tau;
}

template <int kSlots, class Team>
__device__ __forceinline__ void factor_panel(const Params& p, int matrix, int panel, const Stage& stage,
                                             const Rows& rows, Team& team) {
  const int corner = kWidth * panel, first = rows.slots_above(corner), depth = rows.top(first) - corner;
  const float tau = factor_staged<kSlots>(stage, first, rows.slots - first, team, depth,
                                          min(p.reflectors() - corner, kWidth));
  if (depth != 0 || warp() != 0) return;
  if (corner + lane() < p.tau.columns) *p.tau[matrix].at(0, corner + lane()) = tau;
  if (corner < p.triangles.rows) write_triangle(p.triangles[matrix].from(corner, 0), Team::memory().triangle);
}

}  // namespace ltx::qr
