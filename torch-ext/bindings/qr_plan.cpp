#include "bindings/qr_plan.h"

#include <algorithm>
#include <stdexcept>

#include "qr/api.h"

namespace ltx::bindings {

std::tuple<int64_t, int64_t, int64_t, int64_t> qr_plan(int64_t batch, int64_t rows, int64_t columns,
                                                       int64_t q_columns, int64_t arch,
                                                       int64_t multiprocessors) {
  const auto [least, most] = std::minmax({batch, rows, columns, multiprocessors});
  if (least < 1 || most > qr::kMaxSide) {
    throw std::invalid_argument("sizes must be positive, and fit in 31 bits");
  }
  qr::Params p;
  p.batch = batch;
  p.a.rows = rows, p.a.columns = columns, p.q.columns = q_columns;
  const qr::Plan plan = qr::make_plan(p, {static_cast<int>(arch), static_cast<int>(multiprocessors)});
  return {plan.tall_panels, static_cast<int64_t>(plan.method), plan.shared_bytes,
          int64_t{plan.triangle_rows} * plan.triangle_columns + plan.scratch_columns};
}

}  // namespace ltx::bindings
