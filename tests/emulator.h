// Replaces csrc/cuda/arch.h, so that the CUDA kernels run unchanged on a CPU. Each CUDA thread is a fiber.
//
// Every buffer, shared memory included, ends at a guard page and is initialised to NaN. Blocks run in a shuffled order.
// So do a block's warps, each until it blocks, which is the schedule most likely to expose a missing barrier.
#define REFIMPL_CUDA_ARCH_H
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "common.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define __syncthreads() emulator::synchronize_block(__FILE__, __LINE__)

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx, gridDim;

namespace emulator {

// The configuration, which a test may set.
inline std::mt19937 generator;
inline int stage_count = 2;          // 1 emulates sm_75, whose copies are synchronous
inline int sm_count = 132;           // with few SMs, a block iterates over many tiles
inline int max_smem_kilobytes = 98;  // with two stages; the default is that of sm_86
inline std::string removed_barrier;  // "file:line"

inline std::vector<int> launched_block_counts;

constexpr int kMaxThreads = 1024;
constexpr int kStackBytes = 1 << 16;

struct Barrier {
  int waiting_count = 0;
  int generation = 0;
};

inline jmp_buf scheduler_context;
inline jmp_buf fiber_contexts[kMaxThreads];
inline Barrier warp_barriers[32];
inline Barrier block_barrier;
inline char exchange_buffers[32][2][32][64];  // warp, parity of the generation, lane, bytes
inline bool has_exited[kMaxThreads];
inline bool has_progressed;
inline int block_size;
inline int fiber_count;
inline std::function<void()> kernel_body;
inline uint4* dynamic_smem;
inline std::vector<std::pair<uint4*, const uint4*>> pending_copies[kMaxThreads];

inline void yield() {
  if (!_setjmp(fiber_contexts[threadIdx.x])) _longjmp(scheduler_context, 1);
}

inline void arrive_and_wait(Barrier& barrier, int thread_count) {
  const int generation = barrier.generation;
  has_progressed = true;
  if (++barrier.waiting_count == thread_count) barrier = {0, generation + 1};
  while (barrier.generation == generation) yield();
}

inline void synchronize_block(const char* path, int line) {
  const std::string location = std::strrchr(path, '/') + 1 + (":" + std::to_string(line));
  if (location != removed_barrier) arrive_and_wait(block_barrier, block_size);
}

// Every lane contributes a value. Returns a function from a lane's index to its value.
template <class T>
auto gather_warp(const T& value) {
  static_assert(sizeof value <= sizeof exchange_buffers[0][0][0]);
  Barrier& barrier = warp_barriers[threadIdx.x / 32];
  auto* buffers = exchange_buffers[threadIdx.x / 32][barrier.generation % 2];
  std::memcpy(buffers[threadIdx.x % 32], &value, sizeof value);
  arrive_and_wait(barrier, 32);
  return [buffers](int lane) -> const T& { return *reinterpret_cast<const T*>(buffers[lane]); };
}

inline void run_fiber() {
  for (;;) {
    yield();
    kernel_body();
    has_exited[threadIdx.x] = true;
    has_progressed = true;
  }
}

__attribute__((noinline)) inline void resume_thread(unsigned thread, ucontext_t* new_context = nullptr) {
  threadIdx.x = thread;
  if (_setjmp(scheduler_context)) return;
  if (new_context) setcontext(new_context);
  _longjmp(fiber_contexts[thread], 1);
}

inline std::vector<unsigned> make_permutation(unsigned count) {
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  return order;
}

// Runs a warp until all its lanes have exited or wait for other warps. Returns whether it made progress.
inline bool run_warp(unsigned warp) {
  const auto lanes = make_permutation(32);
  for (bool has_ever_progressed = false;; has_ever_progressed = true) {
    has_progressed = false;
    for (unsigned lane : lanes)
      if (!has_exited[warp * 32 + lane]) resume_thread(warp * 32 + lane);
    if (!has_progressed) return has_ever_progressed;
  }
}

inline void run_block(int thread_count) {
  static char stacks[kMaxThreads][kStackBytes];
  for (; fiber_count < thread_count; ++fiber_count) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[fiber_count], 0, kStackBytes};
    makecontext(&context, run_fiber, 0);
    resume_thread(fiber_count, &context);
  }
  block_size = thread_count;
  block_barrier = {};
  std::fill_n(warp_barriers, 32, Barrier{});
  std::fill_n(has_exited, thread_count, false);
  for (auto& copies : pending_copies) copies.clear();
  while (std::count(has_exited, has_exited + thread_count, false)) {
    bool has_any_progressed = false;
    for (unsigned warp : make_permutation(thread_count / 32)) has_any_progressed |= run_warp(warp);
    if (has_any_progressed) continue;
    fiber_count = 0;
    throw std::runtime_error("deadlock: some threads wait at a barrier that the others never reach");
  }
}

struct GuardedRuntime : refimpl::Runtime {
  std::vector<std::pair<char*, size_t>> mappings;

  ~GuardedRuntime() {
    for (auto [start, size] : mappings) munmap(start, size);
  }

  void run_on_threads(int, void (*)(void*), void*) override {}
  char* allocate_arena(size_t) override { return nullptr; }

  void* allocate(size_t byte_count) override {
    const size_t page = 1 << 16;
    const size_t size = (byte_count / page + 1) * page;
    char* start = static_cast<char*>(mmap(nullptr, size + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mappings.emplace_back(start, size + 2 * page);
    mprotect(start + page, size, PROT_READ | PROT_WRITE);
    std::memset(start + page, 0xff, size);
    return start + page + size - byte_count;
  }

  template <class T>
  T* copy_array(const T* source, int64_t count) {
    return source ? static_cast<T*>(std::memcpy(allocate_array<T>(count), source, count * sizeof(T))) : nullptr;
  }
};

}  // namespace emulator

template <class T> T __ldg(const T* source) { return *source; }
template <class T> T __shfl_sync(unsigned, T value, int lane) { return emulator::gather_warp(value)(lane); }
template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  return emulator::gather_warp(value)(threadIdx.x % 32 ^ mask);
}
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline void __threadfence() {}  // all fibers run on one CPU thread
inline void __syncwarp(unsigned = ~0u) { emulator::gather_warp(0); }
template <class T> T atomicAdd(T* address, T value) { return (*address += value) - value; }

inline unsigned __ballot_sync(unsigned, bool predicate) {
  const auto get_predicate = emulator::gather_warp(predicate);
  unsigned mask = 0;
  for (int lane = 0; lane < 32; ++lane) mask |= unsigned(get_predicate(lane)) << lane;
  return mask;
}

namespace refimpl {

template <> inline float fast_exp2(float x) { return exp2f(x); }
template <> inline float elementwise_sqrt(float x) { return sqrtf(x); }

struct Half2 { _Float16 x, y; };
inline unsigned pack_half2(float2 values) { return bit_cast<unsigned>(Half2{_Float16(values.x), _Float16(values.y)}); }
inline float2 unpack_half2(unsigned bits) { return {float(bit_cast<Half2>(bits).x), float(bit_cast<Half2>(bits).y)}; }

// With the fragment layout that arch.h documents.
__attribute__((noinline)) inline void mma_m16n8k16(float (&c)[4], uint4 a, unsigned b0, unsigned b1) {
  struct Operands { float2 a[4], b[2]; };
  const auto get_operands =
      emulator::gather_warp(Operands{{unpack_half2(a.x), unpack_half2(a.y), unpack_half2(a.z), unpack_half2(a.w)},
                                     {unpack_half2(b0), unpack_half2(b1)}});
  for (unsigned i = 0; i < 4; ++i) {
    const unsigned row = threadIdx.x % 32 / 4 + i / 2 * 8;
    const unsigned column = threadIdx.x % 4 * 2 + i % 2;
    float sum = 0;
    for (unsigned k = 0; k < 16; k += 2) {
      const float2 a_values = get_operands(row % 8 * 4 + k % 8 / 2).a[row / 8 + k / 8 * 2];
      const float2 b_values = get_operands(column * 4 + k % 8 / 2).b[k / 8];
      sum += a_values.x * b_values.x + a_values.y * b_values.y;
    }
    c[i] += sum;
  }
}

template <bool kTransposed>
__attribute__((noinline)) uint4 ldmatrix_x4(const uint4* row) {
  struct MatrixRow { uint16_t elements[8]; };
  const auto get_row = emulator::gather_warp(bit_cast<MatrixRow>(*row));
  const int g = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4 * 2;
  const auto get_element = [&](int m, int k) -> unsigned {
    return kTransposed ? get_row(8 * m + k).elements[g] : get_row(8 * m + g).elements[k];
  };
  const auto get_word = [&](int m) { return get_element(m, t) | get_element(m, t + 1) << 16; };
  return {get_word(0), get_word(1), get_word(2), get_word(3)};
}

inline uint4* get_dynamic_smem() { return emulator::dynamic_smem; }
inline int get_stage_count() { return emulator::stage_count; }
inline int get_sm_count() { return emulator::sm_count; }

// The copy may complete at any time, so the old value is destroyed at once and the new one arrives as late as possible.
inline void cp_async(uint4* destination, const uint4* source) {
  *destination = get_stage_count() == 1 ? *source : uint4{~0u, ~0u, ~0u, ~0u};
  if (get_stage_count() == 2) emulator::pending_copies[threadIdx.x].emplace_back(destination, source);
}

inline void cp_async_wait_all() {
  for (auto [destination, source] : emulator::pending_copies[threadIdx.x]) *destination = *source;
  emulator::pending_copies[threadIdx.x].clear();
}

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), dim3 grid, int thread_count, int smem_bytes, Runtime& runtime,
                   Arguments... arguments) {
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535) throw std::runtime_error("invalid grid");
  if (smem_bytes > (get_stage_count() == 1 ? 63 : emulator::max_smem_kilobytes) << 10)
    throw std::runtime_error("smem_bytes exceeds the limit of the emulated GPU");
  emulator::kernel_body = [&] { kernel(arguments...); };
  emulator::dynamic_smem = static_cast<uint4*>(runtime.allocate(smem_bytes));
  emulator::launched_block_counts.push_back(grid.x * grid.y * grid.z);
  gridDim = grid;
  for (unsigned block : emulator::make_permutation(grid.x * grid.y * grid.z)) {
    blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
    std::memset(emulator::dynamic_smem, 0xff, smem_bytes);
    emulator::run_block(thread_count);
  }
}

}  // namespace refimpl
