#pragma once

namespace ltx::ptx {

// A phase ends when no arrival and no byte is outstanding. Bytes may come before they are expected.
struct Barrier {
  int32_t bytes;
  uint32_t arrivals : 15, pending : 15, parity : 1;

  static Barrier& at(uint32_t address) {
    return *static_cast<Barrier*>(emulator::shared_pointer(address, 8));
  }

  void count(int arrived, int expected_bytes) {
    emulator::require(arrived <= pending, "more arrivals than a barrier's phase takes");
    pending -= arrived, bytes += expected_bytes;
    if (pending == 0 && bytes == 0) pending = arrivals, parity ^= 1;
  }
};

inline void mbarrier_init(uint32_t barrier, uint32_t arrivals) {
  Barrier::at(barrier) = {0, arrivals, arrivals, 0};
}

inline void mbarrier_arrive(uint32_t barrier, bool wanted = true) {
  if (wanted) Barrier::at(barrier).count(1, 0);
}

inline void mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
  Barrier::at(barrier).count(1, bytes);
}

inline void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  emulator::wait_until([&] { return Barrier::at(barrier).parity != parity; });
}

// Blocks that use these run one at a time, and leave none of them half full.
inline Barrier named_barriers[16];

inline void named_barrier_arrive(int id, int threads) {
  Barrier& barrier = named_barriers[id];
  if (barrier.pending == barrier.arrivals) barrier.arrivals = barrier.pending = threads;
  barrier.count(1, 0);
}

inline void named_barrier_sync(int id, int threads) {
  const uint32_t parity = named_barriers[id].parity;
  named_barrier_arrive(id, threads);
  emulator::wait_until([&] { return named_barriers[id].parity != parity; });
}

}  // namespace ltx::ptx
