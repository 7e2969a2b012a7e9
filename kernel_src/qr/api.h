// Householder QR of a batch of fp32 matrices.
//
// A strip is a block column, 32 wide. Once factored it is a panel, whose reflectors V and triangular factor T
// stand for I - V T V^T (compact WY). A square is a 32 x 32 tile of a strip, and a team the block or cluster
// that holds the strip.
#pragma once

#include <cstdint>

#include "host/device_facts.h"
#include "host/integer.h"

namespace ltx::qr {

constexpr int kWidth = 32;
// Row and column numbers, and those a few squares past the end, fit in an int.
constexpr int64_t kMaxSide = (int64_t{1} << 31) - (1 << 16);

// Rows of contiguous values. Strides count elements.
struct Matrices {
  float* data = nullptr;
  int64_t matrix_stride = 0, row_stride = 0;
  int rows = 0, columns = 0;

  constexpr float* at(int row, int column) const { return data + row * row_stride + column; }
  constexpr int strips() const { return ceil_div(columns, kWidth); }
  constexpr int squares() const { return ceil_div(rows, kWidth); }

  // The batch from this matrix on.
  constexpr Matrices operator[](int matrix) const {
    return {data + matrix * matrix_stride, matrix_stride, row_stride, rows, columns};
  }

  // What lies right of and below an element.
  constexpr Matrices from(int row, int column) const {
    return {at(row, column), matrix_stride, row_stride, rows - row, columns - column};
  }
};

// What is empty, or not wanted, has no data and no size. Of `a`, a side may be zero; `batch` may not.
struct Params {
  int batch = 0;
  Matrices a;       // only read, unless it is `packed`
  Matrices packed;  // R, and the reflectors below it; workspace if there is no `tau`
  Matrices tau;     // one row
  Matrices q, r;
  // Workspace, of the plan's sizes. Row j of `triangles` is the column of reflector j in its panel's T.
  Matrices triangles, scratch;

  constexpr int reflectors() const { return a.rows < a.columns ? a.rows : a.columns; }
  constexpr int panels() const { return ceil_div(reflectors(), kWidth); }
};

enum class Method {
  kSmall,      // a warp holds a matrix, and gives every output in one launch
  kOneLaunch,  // a block takes a matrix strip by strip
  kSteps,      // a launch for each panel; see schedule.h
};

struct Plan {
  int arch = 0;                    // whose kernels run: 75, 80 or 90
  int tall_panels = 0;             // the first panels, which are too tall to be held on the chip
  int tall_parts = 0;              // the blocks that share each of them
  Method method = Method::kSmall;  // for the other panels
  int triangle_rows = 0, triangle_columns = 0, scratch_columns = 0;
  int shared_bytes = 0;  // of the largest launch
};

// Reads the sizes of `a` and `q` alone.
Plan make_plan(const Params& params, const DeviceFacts& device);

Status factor(const Params& params, const Plan& plan, Stream stream);

}  // namespace ltx::qr
