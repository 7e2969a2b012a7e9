// Runs a grid on one host thread, with a fiber for each CUDA thread. A warp runs as far as it can before the
// next one starts, and so does a lane, so a missing barrier shows in one of the two orders.
#include <ucontext.h>

#include <cstdio>
#include <memory>
#include <vector>

namespace emulator {
namespace {

constexpr int kLanes = 32;
constexpr int kMaxThreads = 1024;
constexpr int kStackBytes = 256 << 10;
constexpr int kMaxSharedBytes = 227 << 10;

enum class State { kReady, kInWarp, kInBlock, kDone };

struct Fiber {
  void* resume[5];
  std::unique_ptr<char[]> stack;
  State state = State::kDone;
  unsigned mask = 0;
  Offer offer;
};

Fiber fibers[kMaxThreads];
Offer exchanged[kLanes];
alignas(128) char shared_memory[kMaxSharedBytes];
void* scheduler[5];
const std::function<void()>* running_kernel;
int current;
bool reversed;
int arch = 90, multiprocessors = 4;

// These are swapcontext without its system call.
[[gnu::noinline]] void jump(void** to) {
  __builtin_longjmp(to, 1);
}

[[gnu::noinline]] void switch_to(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void pause(State state) {
  fibers[current].state = state;
  switch_to(fibers[current].resume, scheduler);
}

void fiber_main() {
  for (;;) {
    (*running_kernel)();
    pause(State::kDone);
  }
}

void run_thread(int thread) {
  current = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y};
  Fiber& fiber = fibers[thread];
  if (fiber.stack) return switch_to(scheduler, fiber.resume);
  fiber.stack.reset(new char[kStackBytes]);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&start, fiber_main, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&start);
}

int nth(int index, int count) {
  return reversed ? count - 1 - index : index;
}

// Wakes the lanes that wait with `mask`, if all of them that are left do.
bool release(Fiber* warp, unsigned mask) {
  const auto joins = [&](int lane) { return (mask >> lane & 1) && warp[lane].state != State::kDone; };
  for (int lane = 0; lane < kLanes; ++lane) {
    if (joins(lane) && (warp[lane].state != State::kInWarp || warp[lane].mask != mask)) return false;
  }
  memset(exchanged, 0xff, sizeof(exchanged));
  for (int lane = 0; lane < kLanes; ++lane) {
    if (joins(lane)) exchanged[lane] = warp[lane].offer, warp[lane].state = State::kReady;
  }
  return true;
}

void run_warp(int first) {
  Fiber* warp = fibers + first;
  do {
    for (int i = 0; i < kLanes; ++i) {
      if (warp[nth(i, kLanes)].state == State::kReady) run_thread(first + nth(i, kLanes));
    }
  } while (std::any_of(warp, warp + kLanes, [&](const Fiber& fiber) {
    return fiber.state == State::kInWarp && release(warp, fiber.mask);
  }));
}

void run_block(int threads, size_t shared_bytes) {
  memset(shared_memory, 0xff, shared_bytes);
  for (int thread = 0; thread < threads; ++thread) fibers[thread].state = State::kReady;
  const int warps = (threads + kLanes - 1) / kLanes;
  for (bool alive = true; alive;) {
    for (int i = 0; i < warps; ++i) run_warp(nth(i, warps) * kLanes);
    alive = false;
    for (int thread = 0; thread < threads; ++thread) {
      State& state = fibers[thread].state;
      if (state == State::kInWarp)
        fprintf(stderr, "thread %d waits for its warp for ever\n", thread), abort();
      if (state == State::kInBlock) state = State::kReady, alive = true;
    }
  }
}

}  // namespace

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  gridDim = config.gridDim, blockDim = config.blockDim;
  const int threads = blockDim.x * blockDim.y * blockDim.z;
  const int blocks = gridDim.x * gridDim.y * gridDim.z;
  if (threads < 1 || threads > kMaxThreads || blocks < 1 || std::max(gridDim.y, gridDim.z) > 65535 ||
      config.dynamicSmemBytes > kMaxSharedBytes) {
    return cudaErrorInvalidConfiguration;
  }
  running_kernel = &kernel;
  for (int i = 0; i < blocks; ++i) {
    const unsigned block = nth(i, blocks);
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    run_block(threads, config.dynamicSmemBytes);
  }
  return cudaSuccess;
}

void* dynamic_shared() {
  return shared_memory;
}

int lane() {
  return current % kLanes;
}

void sync_block() {
  pause(State::kInBlock);
}

const Offer* exchange(unsigned mask, const void* data, size_t bytes) {
  memcpy(&fibers[current].offer, data, bytes);
  fibers[current].mask = mask;
  pause(State::kInWarp);
  return exchanged;
}

}  // namespace emulator

extern "C" {

[[gnu::visibility("default")]] void configure_emulator(bool reversed, int arch, int multiprocessors) {
  emulator::reversed = reversed, emulator::arch = arch, emulator::multiprocessors = multiprocessors;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: *value = emulator::arch / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = emulator::arch % 10; break;
    case cudaDevAttrMultiProcessorCount: *value = emulator::multiprocessors; break;
    case cudaDevAttrL2CacheSize: *value = 50 << 20; break;
    default: return cudaErrorInvalidValue;
  }
  return cudaSuccess;
}

// clang-format off
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return "the emulator refused the call"; }
// clang-format on
}
