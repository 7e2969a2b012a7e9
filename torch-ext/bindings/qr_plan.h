#pragma once

#include <cstdint>
#include <tuple>

namespace ltx::bindings {

// For tests: the tall panels, the method for the others, the shared memory in bytes, and the values
// of workspace for each matrix, the packed factors aside. `q_columns` is zero for no Q.
std::tuple<int64_t, int64_t, int64_t, int64_t> qr_plan(int64_t batch, int64_t rows, int64_t columns,
                                                       int64_t q_columns, int64_t arch,
                                                       int64_t multiprocessors);

}  // namespace ltx::bindings
