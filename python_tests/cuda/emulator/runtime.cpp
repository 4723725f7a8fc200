// Runs a grid on one host thread. One warp runs as far ahead as barriers allow before the next
// starts, in either order, so a missing barrier reads stale or poisoned memory.
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "cuda/runtime/platform.cuh"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

using rotsym::cuda::kWarpSize;
constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 * 1024;
// NaN as a float or a double. As an integer the first is huge, and the second is -1.
constexpr uint16_t kPoison[] = {0x7ff8, 0xffff};

enum class State { running, at_exchange, at_barrier, finished };
using Context = void* [5];  // __builtin_setjmp's; swapcontext would cost a system call per switch

struct Fiber {
  Context context;
  std::unique_ptr<char[]> stack;
  State state;
  int exchanges;
  std::vector<std::pair<const void*, void*>> copies;  // started, and made only when awaited
};

Context scheduler;
Fiber fibers[kMaxThreads];
Parcel parcels[2][kMaxThreads];  // two sets: a lane may run on to its next exchange
const std::function<void()>* body;
char* shared;
size_t shared_size;

bool reversed;
std::string dropped_file;
int dropped_line;

[[noreturn]] void fail(const char* reason) {
  std::fprintf(stderr, "emulator: %s (block %u)\n", reason, blockIdx.x);
  std::abort();
}

[[noreturn]] __attribute__((noinline, noipa)) void jump(Context to) { __builtin_longjmp(to, 1); }

__attribute__((noinline, noipa)) void switch_to(Context from, Context to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void pause(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  switch_to(fiber.context, scheduler);
}

void fiber_main() {
  for (;;) {
    pause(State::finished);
    (*body)();
  }
}

__attribute__((noinline, noipa)) void create(int thread) {
  static ucontext_t start;
  fibers[thread].stack.reset(new char[kStackBytes]);
  getcontext(&start);
  start.uc_stack = {fibers[thread].stack.get(), 0, kStackBytes};
  makecontext(&start, fiber_main, 0);
  threadIdx.x = thread;
  if (!__builtin_setjmp(scheduler) && setcontext(&start)) fail("cannot start a fiber");
}

int in_order(int index, int count) { return reversed ? count - 1 - index : index; }

State run_warp(int warp) {
  Fiber* lanes = fibers + warp * kWarpSize;
  do {
    for (int i = 0; i < kWarpSize; ++i) {
      threadIdx.x = warp * kWarpSize + in_order(i, kWarpSize);
      switch_to(scheduler, fibers[threadIdx.x].context);
    }
    for (int i = 1; i < kWarpSize; ++i)
      if (lanes[i].state != lanes[0].state) fail("a warp's lanes wait at different places");
  } while (lanes[0].state == State::at_exchange);
  return lanes[0].state;
}

void run_block(int warps) {
  std::fill_n(reinterpret_cast<uint16_t*>(shared), shared_size / 2, kPoison[reversed]);
  for (int thread = 0; thread < warps * kWarpSize; ++thread) fibers[thread].exchanges = 0;
  for (int finished = 0; finished < warps;) {
    for (int i = 0; i < warps; ++i) finished += run_warp(in_order(i, warps)) == State::finished;
    if (finished % warps) fail("some warps never reach a barrier");
  }
}

}  // namespace

void run(const rotsym::cuda::LaunchConfig& config, const std::function<void()>& kernel) {
  if (config.threads % kWarpSize || config.threads > kMaxThreads) fail("bad block size");
  for (int thread = 0; thread < config.threads; ++thread)
    if (!fibers[thread].stack) create(thread);
  std::vector<char> memory(config.shared_bytes);  // exactly the size asked for, for ASan to guard
  shared = memory.data();
  shared_size = memory.size();
  body = &kernel;
  blockDim.x = config.threads;
  gridDim.x = config.clamped_blocks();
  for (unsigned block = 0; block < gridDim.x; ++block) {
    blockIdx.x = in_order(block, gridDim.x);
    run_block(config.threads / kWarpSize);
  }
}

void barrier(const char* file, int line) {
  if (line != dropped_line || file != dropped_file) pause(State::at_barrier);
}

const Parcel* exchange(const void* bytes, size_t size) {
  Parcel* set = parcels[fibers[threadIdx.x].exchanges++ % 2];
  std::memcpy(set + threadIdx.x, bytes, size);
  pause(State::at_exchange);
  return set + threadIdx.x / kWarpSize * kWarpSize;
}

void* shared_memory() { return shared; }

extern "C" __attribute__((visibility("default"))) void emulator_reverse(bool value) { reversed = value; }

extern "C" __attribute__((visibility("default"))) void emulator_drop_barrier(const char* file, int line) {
  dropped_file = file;
  dropped_line = line;
}

}  // namespace emulator

namespace rotsym::cuda {

void cp_async(const void* from, void* to) { emulator::fibers[threadIdx.x].copies.emplace_back(from, to); }

void cp_async_wait_all() {
  for (const auto& [from, to] : std::exchange(emulator::fibers[threadIdx.x].copies, {})) std::memcpy(to, from, 16);
}

void ldmatrix_x4(float (&elements)[4], int row) {
  const size_t offset = row - shared_address();
  if (offset >= emulator::shared_size || offset % 16) emulator::fail("ldmatrix on a bad address");
  const int lane = emulator::lane();
  const emulator::Parcel* rows = emulator::exchange(emulator::shared + offset, 4 * sizeof(float));
  for (int m = 0; m < 4; ++m)
    std::memcpy(elements + m, rows[8 * m + lane / 4].bytes + lane % 4 * sizeof(float), sizeof(float));
}

void mma_tf32(float (&sums)[4], const float (&a)[4], float2 b) {
  struct Operands {
    float values[6];
  } mine{{a[0], a[1], a[2], a[3], b.x, b.y}};
  for (float& value : mine.values) value = __uint_as_float(__float_as_uint(value) & kTf32Bits);
  const int g = emulator::lane() / 4, t = emulator::lane() % 4;
  const emulator::Parcel* lanes = emulator::exchange(&mine, sizeof mine);
  for (int k = 0; k < 4; ++k) {
    const auto left = emulator::reinterpret<Operands>(lanes[4 * g + k]);
    for (int col = 0; col < 2; ++col) {
      const auto right = emulator::reinterpret<Operands>(lanes[4 * (2 * t + col) + k]);
      for (int half = 0; half < 2; ++half)
        sums[2 * half + col] += left.values[half] * right.values[4] + left.values[half + 2] * right.values[5];
    }
  }
}

DeviceInfo query_device(int) { return {2, kDefaultSharedBytes, true, false}; }

}  // namespace rotsym::cuda
