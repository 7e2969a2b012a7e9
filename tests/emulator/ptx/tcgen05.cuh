// tcgen05 as the PTX ISA describes it. The descriptors are the kernels' own, and are decoded from their bits.
#pragma once

#include "ptx/tcgen05_descriptors.h"
#include "ptx/tma.cuh"

namespace ltx::ptx {
namespace model {

using emulator::require;

constexpr int field(uint64_t bits, int first, int last) {
  return bits >> first & ((1 << (last - first + 1)) - 1);
}

inline uint32_t* cells(int rank, int lane, int column, int count) {
  require(lane < 128 && column + count <= 512, "an address outside tensor memory");
  return emulator::tensor_memory(rank).cells[lane] + column;
}

// For a load or a store, which the whole warp must reach.
inline uint32_t* own_cells(uint32_t address, int lane, int column, int count) {
  lane += address >> 16;
  require(lane / 32 == threadIdx.x / 32 % 4, "lanes of tensor memory that belong to another warp");
  require(emulator::tensor_memory(emulator::block_rank()).allocated, "tensor memory is not allocated");
  return cells(emulator::block_rank(), lane, (address & 0xffff) + column, count);
}

inline float widen(uint16_t value, int type) {
  return type == 1 ? __uint_as_float(value << 16) : __half2float(emulator::bits_of<__half>(value));
}

// By the canonical layouts of the 128-byte swizzle. `index` is a row of A or a column of B.
inline uint16_t element(uint64_t descriptor, bool transposed, int rank, int index, int k) {
  require(descriptor >> 46 == (1 | 2 << 15), "a shared memory descriptor that is not modelled");
  const int start = field(descriptor, 0, 13) << 4, leading = field(descriptor, 16, 29) << 4,
            stride = field(descriptor, 32, 45) << 4;
  const int offset = transposed ? index % 64 * 2 + index / 64 * leading + k % 8 * 128 + k / 8 * stride
                                : index % 8 * 128 + index / 8 * stride + k * 2;
  return *static_cast<uint16_t*>(
      emulator::shared_pointer(emulator::in_block(emulator::swizzled(start + offset), rank), 2));
}

// a(rank, row, k) gives the bits of A. Each block has 128 rows of the accumulator.
template <int kBlocks, class A>
void start_mma(uint32_t acc, A a, uint64_t b, uint32_t shape, bool accumulate) {
  const int rows = field(shape, 24, 28) << 4, columns = field(shape, 17, 22) << 3;
  require((shape & 0xe080e07f) == 1 << 4 && rows == 128 * kBlocks && acc >> 16 == 0,
          "an MMA that is not modelled");
  require(columns > 0 && columns <= 256 && columns % (8 * kBlocks) == 0, "an MMA of an illegal width");
  emulator::in_background([=, first_rank = emulator::block_rank() / kBlocks * kBlocks] {
    const int share = columns / kBlocks;
    float right[256][16], left[16];
    for (int i = 0; i < 16 * columns; ++i) {
      const uint16_t bits =
          element(b, field(shape, 16, 16), first_rank + i / 16 / share, i / 16 % share, i % 16);
      right[i / 16][i % 16] = widen(bits, field(shape, 10, 12));
    }
    for (int row = 0; row < rows; ++row) {
      const int rank = first_rank + row / 128;
      require(emulator::tensor_memory(rank).allocated, "tensor memory is not allocated");
      for (int k = 0; k < 16; ++k) left[k] = widen(a(rank, row % 128, k), field(shape, 7, 9));
      float* out = reinterpret_cast<float*>(cells(rank, row % 128, acc, columns));
      for (int column = 0; column < columns; ++column) {
        float sum = accumulate ? out[column] : 0.0f;
        for (int k = 0; k < 16; ++k) sum += left[k] * right[column][k];
        out[column] = sum;
      }
    }
  });
}

}  // namespace model

inline bool elect_one() {
  __syncwarp();
  return emulator::lane() == 0;
}

template <int kBlocks>
void tmem_alloc(uint32_t result, uint32_t columns) {
  if (!elect_one()) return;
  emulator::TensorMemory& memory = emulator::tensor_memory(emulator::block_rank());
  emulator::require(columns == 512 && !memory.allocated, "an allocation that is not modelled");
  memset(memory.cells, 0xff, sizeof(memory.cells));
  memory.allocated = true;
  *static_cast<uint32_t*>(emulator::shared_pointer(result, 4)) = 0;
}

template <int kBlocks>
void tmem_dealloc(uint32_t start, uint32_t columns) {
  emulator::require(start == 0 && columns == 512, "tensor memory that was not allocated is freed");
  if (elect_one()) emulator::tensor_memory(emulator::block_rank()).allocated = false;
}

inline void tcgen05_fence_before_sync() {}
inline void tcgen05_fence_after_sync() {}

template <int kBlocks>
void tcgen05_mma(uint32_t acc, SmemDescriptor a, SmemDescriptor b, InstrDescriptor shape, bool accumulate) {
  const auto left = [=](int rank, int row, int k) { return model::element(a.bits(), false, rank, row, k); };
  model::start_mma<kBlocks>(acc, left, b.bits(), shape.bits(), accumulate);
}

template <int kBlocks>
void tcgen05_mma(uint32_t acc, uint32_t a, SmemDescriptor b, InstrDescriptor shape, bool accumulate) {
  const auto left = [=](int rank, int row, int k) -> uint16_t {
    return model::cells(rank, row, a, 8)[k / 2] >> k % 2 * 16;
  };
  model::start_mma<kBlocks>(acc, left, b.bits(), shape.bits(), accumulate);
}

template <int kBlocks>
void tcgen05_commit(uint32_t barrier) {
  emulator::in_background([=] {
    if (kBlocks == 1) return Barrier::at(barrier).count(1, 0);
    for (int rank = 0; rank < kBlocks; ++rank) Barrier::at(emulator::in_block(barrier, rank)).count(1, 0);
  });
}

inline void tma_load_2sm(uint32_t to, const CUtensorMap& map, int4 at, uint32_t barrier) {
  start_box(to, map, at, barrier);
}

constexpr int kRowPiece = 32;

inline void tmem_load_fragment(float (&to)[8], uint32_t from) {
  const int lane = emulator::lane();
  __syncwarp();
  for (int i = 0; i < 8; ++i)
    to[i] = __uint_as_float(
        *model::own_cells(from, lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2, 1));
}

inline void tmem_load_row(float* to, uint32_t from) {
  __syncwarp();
  memcpy(to, model::own_cells(from, emulator::lane(), 0, kRowPiece), 4 * kRowPiece);
}

inline void tmem_store_row(uint32_t to, const void* from) {
  __syncwarp();
  memcpy(model::own_cells(to, emulator::lane(), 0, kRowPiece), from, 4 * kRowPiece);
}

inline void tmem_wait_load() {
  __syncwarp();
}

inline void tmem_wait_store() {
  __syncwarp();
}

}  // namespace ltx::ptx
