// Enough of CUDA C++ for a host compiler to build kgen's kernels unchanged, and a plain twin of each
// primitive that is inline PTX on a GPU. It includes no system header, so a build is quick.
#pragma once
#include "emulator.h"
#include "scalars.h"

#define __global__ __attribute__((flatten, noinline))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define threadIdx (kgen::kgen_thread_index())
#define blockIdx (kgen::kgen_block_index())

// All shared memory is one section, which the emulator swaps between the blocks of a cluster.
#ifdef __APPLE__
#define __shared__ static __attribute__((section("__DATA,kgen_shared")))
extern char kgen_shared_begin[] __asm("section$start$__DATA$kgen_shared");
extern char kgen_shared_end[] __asm("section$end$__DATA$kgen_shared");
#else
#define __shared__ static __attribute__((section("kgen_shared")))
extern char kgen_shared_begin[] __asm("__start_kgen_shared") __attribute__((visibility("hidden")));
extern char kgen_shared_end[] __asm("__stop_kgen_shared") __attribute__((visibility("hidden")));
#endif
__shared__ __attribute__((used)) char kgen_shared_anchor;
extern "C" {
kgen::Module kgen_module = {kgen_shared_begin, kgen_shared_end};
}

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

// Threads.

inline void __syncthreads(int line = __builtin_LINE()) { kgen::kgen_block_barrier(line); }
inline void __threadfence() { kgen::kgen_fence(); }
inline unsigned __shfl_sync(unsigned, unsigned value, int lane, int line = __builtin_LINE()) {
  return kgen::kgen_shuffle(value, lane, line);
}
inline unsigned __ballot_sync(unsigned, bool vote, int line = __builtin_LINE()) {
  return kgen::kgen_shuffle(vote, -1, line);
}
inline unsigned lanes_alike(unsigned value, unsigned bit, int line = __builtin_LINE()) {
  const unsigned set = __ballot_sync(~0u, value & bit, line);
  return value & bit ? set : ~set;
}
inline unsigned __match_any_sync(unsigned, unsigned long long value, int line = __builtin_LINE()) {
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) {
    const unsigned low = kgen::kgen_shuffle(value, lane, line), high = kgen::kgen_shuffle(value >> 32, lane, line);
    lanes |= unsigned(low == unsigned(value) && high == value >> 32) << lane;
  }
  return lanes;
}
inline void __syncwarp(int line = __builtin_LINE()) { kgen::kgen_warp_barrier(line); }
inline void prefetch(const void*) {}
// The bytes that are not wanted may be in a view's gaps, so they are made up, and never read.
inline uint2 load_piece(const char* piece, const char* begin, const char* end) {
  unsigned char bytes[8];
  for (int i = 0; i < 8; ++i) bytes[i] = piece + i >= begin && piece + i < end ? piece[i] : 0xa5;
  uint2 words;
  memcpy(&words, bytes, 8);
  return words;
}
inline void __nanosleep(unsigned) { kgen::kgen_wait_for_memory(); }
inline void cluster_sync(int line = __builtin_LINE()) { kgen::kgen_cluster_barrier(line); }
inline void cluster_leave(int line = __builtin_LINE()) { kgen::kgen_cluster_barrier(line); }
inline const void* in_cluster_block(const void* shared, int rank) {
  return kgen::kgen_in_cluster_block(shared, rank);
}

#define KGEN_ATOMIC(name, updated)                   \
  template <typename T>                              \
  KGEN_UNCHECKED T name##_now(T* cell, T value) {    \
    const T old = *cell;                             \
    *cell = updated;                                 \
    return old;                                      \
  }                                                  \
  template <typename T>                              \
  inline T name(T* cell, T value) {                  \
    kgen::kgen_atomic(cell, sizeof(T));              \
    return name##_now(cell, value);                  \
  }
KGEN_ATOMIC(atomicAdd, old + value)
KGEN_ATOMIC(atomicMax, old > value ? old : value)
KGEN_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
KGEN_ATOMIC(atomicExch, value)
KGEN_ATOMIC(atomicOr, old | value)
KGEN_UNCHECKED unsigned atomicCAS_now(unsigned* cell, unsigned expected, unsigned value) {
  const unsigned old = *cell;
  if (old == expected) *cell = value;
  return old;
}
inline unsigned atomicCAS(unsigned* cell, unsigned expected, unsigned value) {
  kgen::kgen_atomic(cell, sizeof *cell);
  return atomicCAS_now(cell, expected, value);
}

template <typename T>
KGEN_UNCHECKED T atomicCAS_now(T* cell, T expected, T value) {
  const T old = *cell;
  if (old == expected) *cell = value;
  return old;
}
template <typename T>
inline T atomicCAS(T* cell, T expected, T value) {
  kgen::kgen_atomic(cell, sizeof(T));
  return atomicCAS_now(cell, expected, value);
}

template <typename T>
inline void __stwb(T* memory, T value) { *memory = value; }
template <typename T>
inline void __stcs(T* memory, T value) { *memory = value; }

#include "twins.h"

#define KGEN_EXPORT(kernel) \
  extern "C" void launch_##kernel(const unsigned long long* slots) { kgen_launch(kernel, slots); }
