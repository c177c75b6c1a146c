// Shared memory by 32-bit address, the form that barriers, TMA and wgmma descriptors all take.
#pragma once

#include <cstdint>

namespace fastbackend::ptx {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ inline void store_shared(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

__device__ inline void store_shared(uint32_t address, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(first), "f"(second) : "memory");
}

__device__ inline void store_shared_4_bytes(uint32_t address, uint32_t bits) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(bits) : "memory");
}

__device__ inline void store_shared_2_bytes(uint32_t address, uint32_t bits) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "r"(bits) : "memory");
}

__device__ inline void store_shared_byte(uint32_t address, uint32_t bits) {
  asm volatile("st.shared.u8 [%0], %1;" ::"r"(address), "r"(bits) : "memory");
}

__device__ inline void store_shared(uint32_t address, uint2 low, uint2 high) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(low.x), "r"(low.y), "r"(high.x),
               "r"(high.y)
               : "memory");
}

__device__ inline float load_shared_float(uint32_t address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
  return value;
}

__device__ inline float2 load_shared_floats(uint32_t address) {
  float2 values;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(values.x), "=f"(values.y) : "r"(address) : "memory");
  return values;
}

__device__ inline uint32_t load_shared_byte(uint32_t address) {
  uint32_t bits;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(bits) : "r"(address) : "memory");
  return bits;
}

__device__ inline uint32_t load_shared_2_bytes(uint32_t address) {
  uint32_t bits;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(address) : "memory");
  return bits;
}

__device__ inline uint32_t load_shared_4_bytes(uint32_t address) {
  uint32_t bits;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(bits) : "r"(address) : "memory");
  return bits;
}

__device__ inline uint2 load_shared_8_bytes(uint32_t address) {
  uint2 bits;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(bits.x), "=r"(bits.y) : "r"(address) : "memory");
  return bits;
}

__device__ inline uint4 load_shared_16_bytes(uint32_t address) {
  uint4 bits;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "r"(address)
               : "memory");
  return bits;
}

__device__ inline void zero_shared_16_bytes(uint32_t address) {
  asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(address) : "memory");
}

// Four 8x8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i / 8.
__device__ inline void load_matrices(uint32_t (&to)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

__device__ inline void store_matrices(uint32_t address, uint4 from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(from.x),
               "r"(from.y), "r"(from.z), "r"(from.w)
               : "memory");
}

// Lane i gives the address that receives column i % 8 of matrix i / 8.
__device__ inline void store_transposed(uint32_t address, uint32_t matrix) {
  asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(address), "r"(matrix) : "memory");
}

__device__ inline void store_transposed(uint32_t address, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address), "r"(first), "r"(second)
               : "memory");
}

// Orders this thread's ordinary accesses before those of TMA and wgmma.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace fastbackend::ptx
