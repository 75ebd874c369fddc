// Enough of CUDA C++ for a host compiler to build kgen's kernels unchanged, and a plain twin of each
// primitive that is inline PTX on a GPU. It includes no system header, so a build is quick.
#pragma once
#include "runtime.h"

#define __device__
#define __global__ __attribute__((flatten, noinline))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define threadIdx (kgen::kgen_thread_index())
#define blockIdx (kgen::kgen_block_index())
#define memcpy __builtin_memcpy
#define KGEN_UNCHECKED __attribute__((no_sanitize("thread"), noinline))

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
inline void __syncwarp(int line = __builtin_LINE()) { kgen::kgen_warp_barrier(line); }
inline void prefetch(const void*) {}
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

template <typename T>
inline void __stwb(T* memory, T value) { *memory = value; }

// Bits.

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> shift % 32;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << shift % 32 >> 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  const auto pick = [&](int i) { return unsigned(bytes >> (choice >> 4 * i & 7) * 8 & 0xff) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

// Maths.

#define KGEN_UNARY(name)                                        \
  inline float name##f(float x) { return __builtin_##name##f(x); } \
  inline float name(float x) { return __builtin_##name##f(x); }    \
  inline double name(double x) { return __builtin_##name(x); }
#define KGEN_BINARY(name)                                                      \
  inline float name##f(float a, float b) { return __builtin_##name##f(a, b); } \
  inline float name(float a, float b) { return __builtin_##name##f(a, b); }    \
  inline double name(double a, double b) { return __builtin_##name(a, b); }
KGEN_UNARY(fabs) KGEN_UNARY(floor) KGEN_UNARY(ceil) KGEN_UNARY(rint) KGEN_UNARY(sqrt)
KGEN_UNARY(exp) KGEN_UNARY(exp2) KGEN_UNARY(expm1)
KGEN_UNARY(log) KGEN_UNARY(log2) KGEN_UNARY(log10) KGEN_UNARY(log1p)
KGEN_UNARY(sin) KGEN_UNARY(cos) KGEN_UNARY(tan) KGEN_UNARY(asin) KGEN_UNARY(acos) KGEN_UNARY(atan)
KGEN_UNARY(tanh) KGEN_UNARY(erf) KGEN_UNARY(erfc)
KGEN_BINARY(pow) KGEN_BINARY(atan2) KGEN_BINARY(hypot) KGEN_BINARY(fmod) KGEN_BINARY(copysign)

inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return rsqrt(x); }

template <typename T> inline bool isnan(T x) { return __builtin_isnan(x); }
template <typename T> inline bool isinf(T x) { return __builtin_isinf(x); }
template <typename T> inline bool isfinite(T x) { return __builtin_isfinite(x); }
template <typename T> inline T min(T a, T b) { return b < a ? b : a; }
template <typename T> inline T max(T a, T b) { return b > a ? b : a; }

// As on a GPU, -0 is below +0.
inline double fmin(double a, double b) { return a != a || b < a || (a == b && __builtin_signbit(b)) ? b : a; }
inline double fmax(double a, double b) { return a != a || b > a || (a == b && __builtin_signbit(a)) ? b : a; }
inline float fminf(float a, float b) { return fmin(a, b); }
inline float fmaxf(float a, float b) { return fmax(a, b); }

// Conversions.

inline int __float2int_rz(float x) {
  return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x <= -0x1p31f ? -0x7fffffff - 1 : int(x);
}
inline float __double2float_rz(double x) {
  const float nearest = x;
  return fabs(double(nearest)) > fabs(x) ? __uint_as_float(__float_as_uint(nearest) - 1) : nearest;
}
inline float __ull2float_rz(unsigned long long x) {
  const int dropped = x >> 24 ? 40 - __builtin_clzll(x) : 0;
  return x >> dropped << dropped;
}

inline float widen_float16(unsigned short bits) {
  const unsigned magnitude = (bits & 0x7fff) << 13;
  const float value = magnitude >= 0x7c00 << 13 ? __uint_as_float(magnitude | 0x7f800000)
                                                : __uint_as_float(magnitude) * 0x1p112f;
  return bits >> 15 ? -value : value;
}
inline unsigned kgen_nearest_float16(float x) {
  const unsigned sign = __float_as_uint(x) >> 31 << 15, bits = __float_as_uint(fabsf(x));
  if (x != x) return 0x7fff;
  if (fabsf(x) >= 65520.0f) return sign | 0x7c00;
  if (fabsf(x) < 0x1p-14f) return sign | unsigned(rintf(fabsf(x) * 0x1p24f));
  return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}
inline unsigned kgen_nearest_bfloat16(float x) {
  const unsigned bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline unsigned round_to_float16_pair(float low, float high) {
  return kgen_nearest_float16(low) | kgen_nearest_float16(high) << 16;
}
inline unsigned round_to_bfloat16_pair(float low, float high) {
  return kgen_nearest_bfloat16(low) | kgen_nearest_bfloat16(high) << 16;
}

#include "twins.h"

// Launching: each argument arrives in an eight-byte slot.

template <typename T>
KGEN_UNCHECKED T kgen_argument(const unsigned long long* slot) { return *reinterpret_cast<const T*>(slot); }

template <typename... Parameters>
struct KgenLauncher {
  KgenLauncher(void (*kernel)(Parameters...), Parameters... arguments) { kernel(arguments...); }
};

template <typename... Parameters>
inline void kgen_launch(void (*kernel)(Parameters...), const unsigned long long* slots) {
  KgenLauncher<Parameters...>{kernel, kgen_argument<Parameters>(slots++)...};  // Braces keep the order.
}

#define KGEN_EXPORT(kernel) \
  extern "C" void launch_##kernel(const unsigned long long* slots) { kgen_launch(kernel, slots); }
