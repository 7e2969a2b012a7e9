// Runs a grid on one host thread, with a fiber for each CUDA thread. A warp runs as far as it can before the
// next one starts, and so do a lane and a block of a cluster, so a missing barrier shows in one of the two
// orders.
#include <ucontext.h>

#include <cstdio>
#include <deque>
#include <memory>
#include <vector>

namespace emulator {
namespace {

constexpr int kLanes = 32;
constexpr int kMaxThreads = 1024;
constexpr int kStackBytes = 256 << 10;
constexpr int kMaxSharedBytes = 227 << 10;
constexpr int kMaxClusterBlocks = 8;
constexpr int kRankShift = 24;  // in a shared address

enum class State { kReady, kInWarp, kInBlock, kInCluster, kWaiting, kDone };

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
  int group;
};

struct Fiber {
  void* resume[5];
  std::unique_ptr<char[]> stack;
  State state = State::kDone;
  unsigned mask = 0;
  Offer offer;
  const std::function<bool()>* condition = nullptr;
  std::vector<Copy> copies;
  int open_group = 0;
  std::deque<std::function<void()>> background;
};

struct Block {
  Fiber fibers[kMaxThreads];
  alignas(1024) char shared_memory[kMaxSharedBytes];
  TensorMemory tensor_memory;
  bool finished = true;
};

Block cluster[kMaxClusterBlocks];
int cluster_blocks, rank, threads;
size_t shared_bytes;
Fiber* fibers;  // of the running block
Offer exchanged[kLanes];
void* scheduler[5];
const std::function<void()>* running_kernel;
int current;
bool reversed, prompt;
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
    fibers[current].copies.clear();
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

// Whether there are threads in this state, and all the others are done.
bool all_reached(const Block& block, State state) {
  const auto count = [&](State which) {
    return std::count_if(block.fibers, block.fibers + threads,
                         [&](auto& each) { return each.state == which; });
  };
  return count(state) > 0 && count(state) + count(State::kDone) == threads;
}

void wake(Block& block) {
  for (int thread = 0; thread < threads; ++thread) {
    if (block.fibers[thread].state != State::kDone) block.fibers[thread].state = State::kReady;
  }
}

// Returns whether anything ran.
bool run_block() {
  Block& block = cluster[rank];
  fibers = block.fibers;
  const int warps = (threads + kLanes - 1) / kLanes;
  for (bool ran = false;; ran = true) {
    if (all_reached(block, State::kInBlock)) wake(block);
    bool any_ready = false;
    for (Fiber* fiber = fibers; fiber < fibers + threads; ++fiber) {
      if (fiber->state == State::kWaiting && (*fiber->condition)()) fiber->state = State::kReady;
      any_ready |= fiber->state == State::kReady;
    }
    block.finished =
        std::all_of(fibers, fibers + threads, [](auto& each) { return each.state == State::kDone; });
    if (!any_ready) return ran;
    for (int i = 0; i < warps; ++i) run_warp(nth(i, warps) * kLanes);
  }
}

// One piece of the first thread that has any, so that the last thread's work is as late as it can be.
bool run_background() {
  for (int i = 0; i < cluster_blocks * threads; ++i) {
    const int thread = nth(i, cluster_blocks * threads);
    auto& queue = cluster[thread / threads].fibers[thread % threads].background;
    if (!queue.empty()) return queue.front()(), queue.pop_front(), true;
  }
  return false;
}

void run_cluster(unsigned first_block) {
  Block* const end = cluster + cluster_blocks;
  for (Block* block = cluster; block < end; ++block) {
    memset(block->shared_memory, 0xff, shared_bytes);
    for (int thread = 0; thread < threads; ++thread) block->fibers[thread].state = State::kReady;
    block->finished = false;
  }
  while (!std::all_of(cluster, end, [](auto& block) { return block.finished; })) {
    bool ran = false;
    for (int i = 0; i < cluster_blocks; ++i) {
      rank = nth(i, cluster_blocks);
      const unsigned block = first_block + rank;
      blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
      ran |= run_block();
    }
    if (std::all_of(cluster, end, [](auto& block) { return all_reached(block, State::kInCluster); })) {
      std::for_each(cluster, end, wake);
    } else {
      require(ran || run_background(), "threads wait for ever");
    }
  }
  require(!run_background(), "a block left before its copies or MMAs were done");
  require(std::none_of(cluster, end, [](auto& block) { return block.tensor_memory.allocated; }),
          "tensor memory was not freed");
}

}  // namespace

void require(bool condition, const char* problem) {
  if (!condition) fprintf(stderr, "block %u, thread %d: %s\n", blockIdx.x, current, problem), abort();
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& kernel) {
  gridDim = config.gridDim, blockDim = config.blockDim;
  threads = blockDim.x * blockDim.y * blockDim.z;
  shared_bytes = config.dynamicSmemBytes;
  cluster_blocks = 1;
  for (const cudaLaunchAttribute* each = config.attrs; each < config.attrs + config.numAttrs; ++each) {
    if (each->id == cudaLaunchAttributeClusterDimension) cluster_blocks = each->val.clusterDim.x;
  }
  const int blocks = gridDim.x * gridDim.y * gridDim.z;
  if (threads < 1 || threads > kMaxThreads || blocks < 1 || std::max(gridDim.y, gridDim.z) > 65535 ||
      shared_bytes > kMaxSharedBytes || cluster_blocks > (arch >= 90 ? kMaxClusterBlocks : 1) ||
      gridDim.x % cluster_blocks) {
    return cudaErrorInvalidConfiguration;
  }
  running_kernel = &kernel;
  const int clusters = blocks / cluster_blocks;
  for (int i = 0; i < clusters; ++i) run_cluster(nth(i, clusters) * cluster_blocks);
  return cudaSuccess;
}

void* dynamic_shared() {
  return cluster[rank].shared_memory;
}

uint32_t shared_address(const void* pointer) {
  const size_t offset = static_cast<const char*>(pointer) - cluster[rank].shared_memory;
  require(offset < shared_bytes, "no address in dynamic shared memory");
  return in_block(offset, rank);
}

uint32_t in_block(uint32_t address, int block) {
  return address % (1 << kRankShift) | block << kRankShift;
}

void* shared_pointer(uint32_t address, size_t bytes) {
  const uint32_t block = address >> kRankShift, offset = address % (1 << kRankShift);
  require(block < cluster_blocks && !cluster[block].finished, "an address in a block that is not running");
  require(offset + bytes <= shared_bytes && offset % bytes == 0,
          "a shared address out of bounds or misaligned");
  return cluster[block].shared_memory + offset;
}

void start_copy(uint32_t to, const void* from, size_t bytes) {
  require(reinterpret_cast<uintptr_t>(from) % bytes == 0, "a copy from a misaligned address");
  Fiber& fiber = fibers[current];
  fiber.copies.push_back({memset(shared_pointer(to, bytes), 0xff, bytes), from, bytes, fiber.open_group});
}

void commit_copies() {
  ++fibers[current].open_group;
}

void finish_copies(int pending_groups) {
  Fiber& fiber = fibers[current];
  auto copy = fiber.copies.begin();
  for (; copy != fiber.copies.end() && copy->group < fiber.open_group - pending_groups; ++copy) {
    copy->from ? memcpy(copy->to, copy->from, copy->bytes) : memset(copy->to, 0, copy->bytes);
  }
  fiber.copies.erase(fiber.copies.begin(), copy);
}

void in_background(std::function<void()> work) {
  prompt ? work() : fibers[current].background.push_back(std::move(work));
}

void wait_for_background() {
  wait_until([&queue = fibers[current].background] { return queue.empty(); });
}

TensorMemory& tensor_memory(int block) {
  return cluster[block].tensor_memory;
}

int block_rank() {
  return rank;
}

int lane() {
  return current % kLanes;
}

void sync_block() {
  pause(State::kInBlock);
}

void cluster_sync() {
  pause(State::kInCluster);
}

void wait_until(const std::function<bool()>& condition) {
  fibers[current].condition = &condition;
  while (!condition()) pause(State::kWaiting);
}

const Offer* exchange(unsigned mask, const void* data, size_t bytes) {
  memcpy(&fibers[current].offer, data, bytes);
  fibers[current].mask = mask;
  pause(State::kInWarp);
  return exchanged;
}

}  // namespace emulator

extern "C" {

[[gnu::visibility("default")]] void configure_emulator(bool reversed, bool prompt, int arch,
                                                       int multiprocessors) {
  emulator::reversed = reversed, emulator::prompt = prompt;
  emulator::arch = arch, emulator::multiprocessors = multiprocessors;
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
