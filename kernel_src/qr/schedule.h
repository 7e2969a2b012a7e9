// Which strips a launch updates, where each panel has a launch of its own.
//
// Step k brings strip k up to date and factors it. Beside that, it updates strip k + 1, so that the next
// step has a single panel to apply before it factors, and every kDelay-th strip after. A wide matrix ends
// with a step that factors nothing and updates all that is left.
#pragma once

#include "qr/tiles.h"

namespace ltx::qr {

struct Step {
  int index, panels;

  constexpr int count(int strips) const {
    if (index == panels) return strips - panels;
    return index == 0 ? 1 : 1 + ceil_div(strips - index - 1, Tuning::kDelay);
  }

  constexpr int strip(int nth) const {
    return index == panels || nth == 0 ? index + nth : index + 1 + (nth - 1) * Tuning::kDelay;
  }

  // The first panel that the strip still lacks. With none applied, it has not been read from the input yet.
  constexpr int first_panel(int strip) const {
    const int steps_since = Tuning::kDelay - (strip - index + Tuning::kDelay - 1) % Tuning::kDelay;
    return std::max(index - steps_since, 0);
  }

  // No strip changes above this square.
  constexpr int first_square() const { return first_panel(index + 1); }
};

}  // namespace ltx::qr
