// A block's part of a strip: which rows it is, and its place in shared memory and in registers.
#pragma once

#include "device/reduce.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/shared.cuh"
#include "qr/tiles.h"

namespace ltx::qr {

constexpr int kChunks = kWidth / 4;  // of 16 bytes, in a row

// Lane 4g + t holds chunk g of its warp's rows 2t and 2t + 1, in every square.
// clang-format off
__device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }
__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int own_chunk() { return lane() / 4; }
__device__ __forceinline__ int own_pair() { return lane() % 4; }
__device__ __forceinline__ int own_row() { return kWarpRows * warp() + 2 * own_pair(); }
// clang-format on

__device__ __forceinline__ void unpack(float (&to)[4], float4 from) {
  to[0] = from.x, to[1] = from.y, to[2] = from.z, to[3] = from.w;
}

__device__ __forceinline__ float4 pack(const float (&from)[4]) {
  return {from[0], from[1], from[2], from[3]};
}

__device__ __forceinline__ float4 plus(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ __forceinline__ float4* chunks_of(float* values) {
  return reinterpret_cast<float4*>(values);
}

// The squares that a block holds, one in each slot. The blocks of a cluster take them in turn.
struct Rows {
  int first, step, slots;

  __device__ __forceinline__ Rows(int first_square, int blocks, int rows, int max_slots)
      : first(kWidth * first_square), step(kWidth * blocks), slots(min(slots_above(rows), max_slots)) {}

  __device__ __forceinline__ int top(int slot) const { return first + slot * step; }
  __device__ __forceinline__ int slots_above(int row) const { return ceil_div(max(row - first, 0), step); }
};

// A warp's rows in shared memory, on their way to or from registers. No other warp touches them.
class Stage {
 public:
  static constexpr int kSlotChunks = kWarpRows * kChunks;

  __device__ __forceinline__ Stage(float* squares, int slots)
      : chunks_(chunks_of(squares) + warp() * slots * kSlotChunks) {}

  __device__ __forceinline__ float4& chunk(int slot, int row, int index) const {
    return chunks_[slot * kSlotChunks + (row * kChunks + (index ^ row))];
  }

  // With zeros outside the matrix.
  __device__ __forceinline__ void fetch(const Matrices& from, int column, const Rows& rows) const {
    __syncwarp();
    copy_in(from, column, rows, 0, rows.slots);
    finish_copies();
  }

  // A panel's V in slots [begin, end): ones on the diagonal, and zeros above.
  __device__ __forceinline__ void fetch_reflectors(const Matrices& packed, int panel, const Rows& rows,
                                                   int begin, int end) const {
    const int corner = kWidth * panel, below = rows.slots_above(corner + kWidth);
    __syncwarp();
    copy_in(packed, corner, rows, below, end);
#pragma unroll 1
    for (int slot = begin; slot < min(below, end); ++slot) {
      const int top = rows.top(slot) + kWarpRows * warp(), column = corner + lane();
#pragma unroll
      for (int row = 0; row < kWarpRows; ++row) {
        if (top + row == column) {
          word(slot, row) = 1.0f;
        } else {
          ptx::cp_async_word(ptx::shared_address(&word(slot, row)), packed.at(top + row, column),
                             top + row > column && top + row < packed.rows && column < packed.columns);
        }
      }
    }
    finish_copies();
  }

  __device__ __forceinline__ void write(const Matrices& to, int column, const Rows& rows) const {
    __syncwarp();
    visit(to, column, rows, 0, rows.slots, [](auto& staged, float* address, bool inside) {
      if (inside) *reinterpret_cast<decltype(&staged)>(address) = staged;
    });
  }

 private:
  __device__ __forceinline__ float& word(int slot, int row) const {
    return reinterpret_cast<float*>(&chunk(slot, row, lane() / 4))[lane() % 4];
  }

  __device__ __forceinline__ static void copy(float4& to, const float* from, bool wanted) {
    ptx::cp_async(ptx::shared_address(&to), from, wanted);
  }

  __device__ __forceinline__ static void copy(float& to, const float* from, bool wanted) {
    ptx::cp_async_word(ptx::shared_address(&to), from, wanted);
  }

  __device__ __forceinline__ static void finish_copies() {
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
    __syncwarp();
  }

  __device__ __forceinline__ void copy_in(const Matrices& from, int column, const Rows& rows, int begin,
                                          int end) const {
    visit(from, column, rows, begin, end,
          [](auto& staged, const float* address, bool inside) { copy(staged, address, inside); });
  }

  // Pairs what is staged with its address in the matrix: by chunks if the rows are aligned, or else by words.
  template <class Body>
  __device__ __forceinline__ void visit(const Matrices& matrix, int column, const Rows& rows, int begin,
                                        int end, Body body) const {
    const bool aligned =
        reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && (matrix.row_stride | matrix.columns) % 4 == 0;
    const int first_row = aligned ? lane() / kChunks : 0;
    column += aligned ? 4 * (lane() % kChunks) : lane();
    const int top = rows.top(begin) + kWarpRows * warp() + first_row;
    int rows_left = column < matrix.columns ? matrix.rows - top : 0;
    float* address = matrix.at(top, column);
    const int64_t jump = rows.step * matrix.row_stride;
    if (aligned) {
#pragma unroll 2
      for (int slot = begin; slot < end; ++slot, address += jump, rows_left -= rows.step) {
        body(chunk(slot, first_row, lane() % kChunks), address, rows_left > 0);
        body(chunk(slot, first_row + 4, lane() % kChunks), address + 4 * matrix.row_stride, rows_left > 4);
      }
    } else {
#pragma unroll 1
      for (int slot = begin; slot < end; ++slot, address += jump, rows_left -= rows.step) {
        float* in_row = address;
#pragma unroll
        for (int row = 0; row < kWarpRows; ++row, in_row += matrix.row_stride) {
          body(word(slot, row), in_row, rows_left > row);
        }
      }
    }
  }

  float4* chunks_;
};

// A thread's values. Those of slot s are rows 2s and 2s + 1.
template <int kSlots>
struct Tile {
  static constexpr int kRows = 2 * kSlots;
  float values[kRows][4];

  // From `count` slots of the stage, starting at `first`. The rest is zero.
  __device__ __forceinline__ void load(const Stage& stage, int first, int count) {
    visit(stage, first, count, [](float (&row)[4], const float4* staged, bool inside) {
      unpack(row, inside ? *staged : float4{});
    });
  }

  __device__ __forceinline__ void store(const Stage& stage, int first, int count) {
    __syncwarp();
    visit(stage, first, count, [](const float (&row)[4], float4* staged, bool inside) {
      if (inside) *staged = pack(row);
    });
  }

 private:
  template <class Body>
  __device__ __forceinline__ void visit(const Stage& stage, int first, int count, Body body) {
    float4* even = &stage.chunk(first, 2 * own_pair(), own_chunk());
    float4* odd = &stage.chunk(first, 2 * own_pair() + 1, own_chunk());
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      body(values[2 * slot], even + slot * Stage::kSlotChunks, slot < count);
      body(values[2 * slot + 1], odd + slot * Stage::kSlotChunks, slot < count);
    }
  }
};

}  // namespace ltx::qr
