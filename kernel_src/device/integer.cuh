#pragma once

#include "host/integer.h"

namespace ltx {

template <class Index>
struct Division {
  Index quotient;
  Index remainder;
};

template <class Index>
__device__ __forceinline__ Division<Index> divide(Index dividend, const Divisor<Index>& divisor) {
  Index quotient;
  if constexpr (sizeof(Index) == 4) {
    quotient = __umulhi(dividend << 1, divisor.multiplier) >> divisor.shift;
  } else {
    quotient = __umul64hi(dividend << 1, divisor.multiplier) >> divisor.shift;
  }
  return {quotient, dividend - quotient * divisor.value};
}

}  // namespace ltx
