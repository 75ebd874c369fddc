// What a kernel of plain loops needs around it.
#pragma once
#include "scalars.h"

// Whether this launch may use OpenMP's threads.
static thread_local bool threaded;

// Asks for as many elements as a step takes, some steps on. A prefetch may name any address.
template <int N, typename T>
inline void prefetch_ahead(const T* first) {
  for (unsigned byte = 0; byte < N * sizeof(T); byte += 64) __builtin_prefetch((const void*)((unsigned long)first + 2048 + byte));
}

// libm's exp cannot be vectorised. This one is off by about an ulp at most, and the same in a vector as outside one.
template <int TERMS, typename Bits, typename Float>
inline Float exp_by_series(Float x, Float limit, Float ln2_high, Float ln2_low) {
  constexpr int FRACTION = sizeof(Float) == 4 ? 23 : 52, BIAS = sizeof(Float) == 4 ? 127 : 1023;
  constexpr Float ROUNDER = 1.5 * (Bits(1) << FRACTION);
  const auto two_to = [](Bits power) { return __builtin_bit_cast(Float, (power + BIAS) << FRACTION); };
  const auto fused = [](Float a, Float b, Float c) { return sizeof(Float) == 4 ? Float(fmaf(a, b, c)) : Float(fma(a, b, c)); };
  const Float clamped = x < -limit ? -limit : x > limit ? limit : x;
  const Float shifted = clamped * Float(1.4426950408889634) + ROUNDER, twos = shifted - ROUNDER;
  const Float rest = fused(-twos, ln2_low, fused(-twos, ln2_high, clamped));
  double coefficients[TERMS + 1] = {1};
#pragma GCC unroll 16
  for (int i = 1; i <= TERMS; ++i) coefficients[i] = coefficients[i - 1] / i;
  Float series = coefficients[TERMS];
#pragma GCC unroll 16
  for (int i = TERMS - 1; i >= 2; --i) series = fused(series, rest, coefficients[i]);
  // Two factors, since one could not reach the subnormals.
  const Bits power = __builtin_bit_cast(Bits, shifted) - __builtin_bit_cast(Bits, ROUNDER);
  const Bits half = (power + 2 * BIAS) / 2 - BIAS;
  return (1 + fused(series * rest, rest, rest)) * two_to(half) * two_to(power - half);
}
inline float vector_exp(float x) { return exp_by_series<7, unsigned>(x, 104.0f, 0.693359375f, -2.12194440e-4f); }
inline double vector_exp(double x) {
  return exp_by_series<13, unsigned long long>(x, 746.0, 0.6931471803691238, 1.9082149292705877e-10);
}
inline float quick_exp2(float x) {
  const int whole = __float2int_rz(rintf(min(max(x, -126.0f), 127.0f)));
  return x < -126 ? 0 : vector_exp((x - whole) * 0.6931472f) * __int_as_float((whole + 127) << 23);
}
#define expf(x) vector_exp(x)
#define exp(x) vector_exp(x)

#define KGEN_EXPORT(kernel)                                                            \
  extern "C" void launch_##kernel(const unsigned long long* slots, int may_thread) {   \
    threaded = may_thread;                                                             \
    kgen_launch(kernel, slots);                                                        \
  }
