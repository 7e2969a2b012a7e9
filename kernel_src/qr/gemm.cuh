// The two large GEMMs of an update, over a warp's rows: V^T C, and C - V Y. C is in registers, V in the
// stage, and a thread has rows 8t to 8t + 7 of its chunk of V^T C.
#pragma once

#include "ptx/opaque.cuh"
#include "ptx/tf32.cuh"
#include "qr/team.cuh"

namespace ltx::qr {

// fp32 values as sums of two tf32 values. Rounding the first leaves the error of the second without a bias.
template <int N>
struct Split {
  uint32_t high[N], low[N];

  __device__ __forceinline__ void set(int index, float value) {
    high[index] = (__float_as_uint(value) + 0x1000) & 0xffffe000;
    low[index] = __float_as_uint(value - __uint_as_float(high[index]));
  }

  // For one that has many uses.
  __device__ __forceinline__ Split kept() const {
    Split copy;
#pragma unroll
    for (int i = 0; i < N; ++i) copy.high[i] = ptx::opaque(high[i]), copy.low[i] = ptx::opaque(low[i]);
    return copy;
  }
};

__device__ __forceinline__ void mma_3xtf32(float (&d)[4], const Split<4>& a, const Split<2>& b) {
  ptx::mma_tf32(d, a.low, b.high);
  ptx::mma_tf32(d, a.high, b.low);
  ptx::mma_tf32(d, a.high, b.high);
}

// Both are computed transposed, with C's columns along the mma's 16 rows: the registers that take the second
// GEMM are then the first one's operand as they stand. Tensor cores truncate as they accumulate, so each
// short run of K starts from zero and is added in fp32.
template <class Config>
struct Tf32x3Gemms {
  using Values = float[2 * Config::kSlots][4];
  static constexpr int kGroup = Config::kGroup;

  // Half of the chunk, from two rows.
  __device__ __forceinline__ static Split<4> operand(const float (&first)[4], const float (&second)[4],
                                                     int half) {
    Split<4> a;
#pragma unroll
    for (int i = 0; i < 4; ++i) a.set(i, (i < 2 ? first : second)[2 * half + i % 2]);
    return a;
  }

  __device__ __forceinline__ static void project(float (&acc)[8][4], const Values& c, const Stage& v,
                                                 int begin, int end) {
#pragma unroll
    for (int first = 0; first < Config::kSlots; first += kGroup) {
      if (first < begin || first >= end) continue;
      float d[2][4][4] = {};
#pragma unroll
      for (int slot = first; slot < first + kGroup; ++slot) {
        const Split<4> a[2] = {operand(c[2 * slot], c[2 * slot + 1], 0),
                               operand(c[2 * slot], c[2 * slot + 1], 1)};
        float even[4], odd[4];
        unpack(even, v.chunk(slot, 2 * own_pair(), own_chunk()));
        unpack(odd, v.chunk(slot, 2 * own_pair() + 1, own_chunk()));
#pragma unroll
        for (int tile = 0; tile < 4; ++tile) {  // of the reflectors 4n + tile
          Split<2> b;
          b.set(0, even[tile]), b.set(1, odd[tile]);
          mma_3xtf32(d[0][tile], a[0], b), mma_3xtf32(d[1][tile], a[1], b);
        }
      }
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const int row = i / 4, column = i % 4;
        acc[row][column] += d[column / 2][row % 4][2 * (column % 2) + row / 4];
      }
    }
  }

  __device__ __forceinline__ static void subtract(Values& c, const Stage& v, const float4* weights, int begin,
                                                  int end) {
    // Half of the reflectors at a time, for the registers' sake.
#pragma unroll 1
    for (int part = 0; part < 2; ++part) {
      float y[4][4];
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        unpack(y[row], weights[square_index(8 * own_pair() + 4 * part + row, own_chunk())]);
      }
      const Split<4> a[2][2] = {{operand(y[0], y[1], 0).kept(), operand(y[0], y[1], 1).kept()},
                                {operand(y[2], y[3], 0).kept(), operand(y[2], y[3], 1).kept()}};
#pragma unroll
      for (int first = 0; first < Config::kSlots; first += kGroup) {
        if (first < begin || first >= end) continue;
#pragma unroll
        for (int slot = first; slot < first + kGroup; ++slot) {
          float reflectors[4], d[2][4] = {};
          unpack(reflectors, v.chunk(slot, lane() / 4, 2 * own_pair() + part));
#pragma unroll
          for (int step = 0; step < 2; ++step) {
            Split<2> b;
            b.set(0, reflectors[2 * step]), b.set(1, reflectors[2 * step + 1]);
            mma_3xtf32(d[0], a[step][0], b), mma_3xtf32(d[1], a[step][1], b);
          }
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const int row = i / 4, column = i % 4;
            c[2 * slot + row][column] -= d[column / 2][2 * (column % 2) + row];
          }
        }
      }
    }
  }
};

template <class Config>
struct SimtGemms {
  using Values = float[2 * Config::kSlots][4];

  __device__ __forceinline__ static void project(float (&acc)[8][4], const Values& c, const Stage& v,
                                                 int begin, int end) {
#pragma unroll 1
    for (int pair = 0; pair < 4; ++pair) {
#pragma unroll
      for (int row = 0; row < 2 * Config::kSlots; ++row) {
        if (row / 2 < begin || row / 2 >= end) continue;
        float values[4], reflectors[2][4];
#pragma unroll
        for (int column = 0; column < 4; ++column) {
          values[column] = __shfl_sync(kFullWarp, c[row][column], pair, 4);
        }
        unpack(reflectors[0], v.chunk(row / 2, 2 * pair + row % 2, 2 * own_pair()));
        unpack(reflectors[1], v.chunk(row / 2, 2 * pair + row % 2, 2 * own_pair() + 1));
#pragma unroll
        for (int i = 0; i < 32; ++i) {
          acc[i / 4][i % 4] = fmaf(reflectors[i / 16][i / 4 % 4], values[i % 4], acc[i / 4][i % 4]);
        }
      }
    }
  }

  __device__ __forceinline__ static void subtract(Values& c, const Stage& v, const float4* weights, int begin,
                                                  int end) {
#pragma unroll 1
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      float y[4][4];
#pragma unroll
      for (int row = 0; row < 4; ++row) unpack(y[row], weights[square_index(4 * chunk + row, own_chunk())]);
#pragma unroll
      for (int row = 0; row < 2 * Config::kSlots; ++row) {
        if (row / 2 < begin || row / 2 >= end) continue;
        float reflectors[4];
        unpack(reflectors, v.chunk(row / 2, 2 * own_pair() + row % 2, chunk));
#pragma unroll
        for (int i = 0; i < 16; ++i) c[row][i % 4] = fmaf(-reflectors[i / 4], y[i / 4][i % 4], c[row][i % 4]);
      }
    }
  }
};

}  // namespace ltx::qr
