// Scalar helpers, and the interface through which a kernel gets memory, threads and a stream.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define HOST_DEVICE_INLINE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE_INLINE inline __attribute__((always_inline))
#endif

namespace refimpl {

constexpr float kLn2 = 0.6931471805599453f;

HOST_DEVICE_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
HOST_DEVICE_INLINE int64_t round_up(int64_t a, int64_t multiple) { return ceil_div(a, multiple) * multiple; }

// T is a scalar or a SIMD vector, on which `?:` selects lane by lane.
template <class T>
HOST_DEVICE_INLINE T maximum(T a, T b) { return a > b ? a : b; }
template <class T>
HOST_DEVICE_INLINE T minimum(T a, T b) { return a < b ? a : b; }

// Defined for each device, in cpu/simd.h and cuda/arch.h. fast_exp2 requires x <= 100.
template <class T>
HOST_DEVICE_INLINE T fast_exp2(T x);
template <class T>
HOST_DEVICE_INLINE T elementwise_sqrt(T x);

template <class To, class From>
HOST_DEVICE_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The resources of one kernel call. bindings.cpp implements it with torch's allocator and thread pool.
struct Runtime {
  void* stream = nullptr;  // a cudaStream_t
  int thread_count = 1;

  // Returns uninitialised, 64-byte-aligned memory that stays valid until the call returns.
  virtual void* allocate(size_t byte_count) = 0;

  // Calls function(context) `count` times, in parallel.
  virtual void run_on_threads(int count, void (*function)(void*), void* context) = 0;

  // A runtime that checks bounds returns null here, and then gets one `allocate` call for each array.
  virtual char* allocate_arena(size_t byte_count) { return allocate_array<char>(byte_count); }

  template <class T>
  T* allocate_array(int64_t count) {
    return static_cast<T*>(allocate(count * sizeof(T)));
  }

  // Allocates several arrays from one arena, because an allocation costs as much as a small tile.
  // `list_arrays(reserve)` must call reserve(pointer, element_count) for each array.
  template <class ListArrays>
  void allocate_workspace(ListArrays list_arrays) {
    size_t byte_count = 0;
    list_arrays([&](auto*& pointer, int64_t count) { byte_count += round_up(count * sizeof *pointer, 64); });
    char* next = allocate_arena(byte_count);
    list_arrays([&](auto*& pointer, int64_t count) {
      pointer = static_cast<std::decay_t<decltype(pointer)>>(next ? next : allocate(count * sizeof *pointer));
      if (next) next += round_up(count * sizeof *pointer, 64);
    });
  }
};

}  // namespace refimpl
