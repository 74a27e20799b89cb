// The PTX instructions and CUDA runtime calls of the sm_75 and sm_80 kernels. The tests emulate this file.
#ifndef REFIMPL_CUDA_ARCH_H
#define REFIMPL_CUDA_ARCH_H

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../common.h"

namespace refimpl {

template <>
HOST_DEVICE_INLINE float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
#endif
  return x;
}

template <>
HOST_DEVICE_INLINE float elementwise_sqrt(float x) { return sqrtf(x); }

// Converts two floats to float16, with `values.x` in the low bits.
__device__ __forceinline__ unsigned pack_half2(float2 values) {
  __half2 halves = __float22half2_rn(values);
  return reinterpret_cast<unsigned&>(halves);
}

__device__ __forceinline__ float2 unpack_half2(unsigned bits) {
  return __half22float2(reinterpret_cast<__half2&>(bits));
}

// c[16, 8] += a[16, 16] b[16, 8] on the tensor cores. With g = lane / 4 and t = 2 (lane % 4), a lane holds
//   a.x = a[g][t, t+1]   a.y = a[g+8][t, t+1]   a.z = a[g][t+8, t+9]   a.w = a[g+8][t+8, t+9]
//   b0 = b[t, t+1][g]    b1 = b[t+8, t+9][g]    c[0, 1] = c[g][t, t+1]   c[2, 3] = c[g+8][t, t+1]
__device__ __forceinline__ void mma_m16n8k16(float (&c)[4], uint4 a, unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else  // sm_75 has only k = 8
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};\n\t"
               "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

__device__ __forceinline__ uint4* get_dynamic_smem() {
  extern __shared__ uint4 dynamic_smem[];
  return dynamic_smem;
}

// Loads four 8 x 8 float16 matrices from shared memory. Lane 8 m + r passes the address of row r of matrix m.
// Of each matrix m, a lane receives m[g][t, t+1], or m[t, t+1][g] if kTransposed.
template <bool kTransposed>
__device__ __forceinline__ uint4 ldmatrix_x4(const uint4* row) {
  const unsigned address = unsigned(__cvta_generic_to_shared(row));
  uint4 m;
  if constexpr (kTransposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
        : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(address) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
        : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(address) : "memory");
  return m;
}

// Starts a copy from global to shared memory, which completes at any time before this thread's cp_async_wait_all.
__device__ __forceinline__ void cp_async(uint4* destination, const uint4* source) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
      :: "r"(unsigned(__cvta_generic_to_shared(destination))), "l"(__cvta_generic_to_global(source)) : "memory");
#else
  *destination = *source;
#endif
}

__device__ __forceinline__ void cp_async_wait_all() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

inline void check_cuda(cudaError_t error) {
  if (error) throw std::runtime_error(std::string("refimpl: ") + cudaGetErrorString(error));
}

inline int get_device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check_cuda(cudaGetDevice(&device));
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int get_sm_count() { return get_device_attribute(cudaDevAttrMultiProcessorCount); }

// The depth of the shared-memory pipeline. sm_75 has no cp.async, and its 64 KB hold only one stage.
__host__ __device__ inline int get_stage_count() {
#ifdef __CUDA_ARCH__
  return __CUDA_ARCH__ >= 800 ? 2 : 1;
#else
  return get_device_attribute(cudaDevAttrComputeCapabilityMajor) >= 8 ? 2 : 1;
#endif
}

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), dim3 grid, int thread_count, int smem_bytes, Runtime& runtime,
                   Arguments... arguments) {
  constexpr int kDefaultSmemLimit = 47 << 10;  // 48 KB, less the kernels' static shared memory
  if (smem_bytes > kDefaultSmemLimit)
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, smem_bytes));
  kernel<<<grid, thread_count, smem_bytes, static_cast<cudaStream_t>(runtime.stream)>>>(arguments...);
  check_cuda(cudaGetLastError());
}

}  // namespace refimpl
#endif
