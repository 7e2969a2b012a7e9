// Which row kernel runs, and with what block. Host code only.
#pragma once

#include "rowwise/api.h"

namespace ltx::rowwise {

constexpr int kMaxBlockThreads = 1024;
constexpr int kMaxResidentThreads = 512;  // more would leave each too few registers

constexpr int kResidentVectors = 2;  // of a row, in each thread of a norm
constexpr int kMaxResidentRowBytes = kMaxResidentThreads * kResidentVectors * kVectorBytes;
constexpr int64_t kMaxBackwardElements = int64_t{1} << 32;  // their vectors are counted in 31 bits
constexpr int kGroupRows = 4;
constexpr int kQuantizeVectors = 4;
constexpr int kMaxQuantizedWidth = kMaxBlockThreads * kQuantizeVectors * 8;

// LTX's tables are as large as q and k together, so there a thread rotates both with one read of them.
constexpr int heads_per_thread(Pairing pairing, bool normalized) {
  return pairing == Pairing::kAdjacentCompact && normalized ? 2 : 1;
}

enum class Path {
  kResident,  // 16-byte accesses; 32-bit indices, one dtype, and the row stays in registers
  kGrouped,   // the same, for a norm whose rows share their modulation: a thread takes kGroupRows of them
  kVector,    // 16-byte accesses; any width and dtypes, and a norm reads its row again from cache
  kScalar,    // any strides and alignment
};

// The block is (threads_per_row, rows_per_block). Only the width decides threads_per_row, and with
// it the order of a row's sum: a row's result does not depend on the rows beside it.
struct Plan {
  Path path;
  int threads_per_row;
  int rows_per_block;
  // A block that waits on a sum has no loads in flight, so it asks L2 for the row this far ahead.
  int prefetch_distance = 0;
};

// Whether every row of `operand` can be read `lanes` elements at a time. An absent one can.
bool is_vectorizable(const Operand& operand, int lanes);

// Whether 32-bit arithmetic can count `items`, or step through the rows of `operand`.
bool fits_32_bits(int64_t items);
bool fits_32_bits(const Operand& operand);

Plan plan_norm(const NormParams& params);

// Of resident 16-bit rows: an RMSNorm alone or after a residual, or either norm modulated with tables.
bool can_quantize_in_norm(const QuantizedNormParams& params);

// Resident, for aligned rows of up to kMaxQuantizedWidth 16-bit values. There is no other kernel.
Plan plan_quantize(const QuantizeParams& params);

// Resident or scalar.
Plan plan_rope(const RopeParams& params);

}  // namespace ltx::rowwise
