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

// Between -0.5 and 0.5.
inline float small_exp2(float x) {
  return horner(x, {1.0f, 0.6931472f, 0.24022648f, 0.055503324f, 0.009618437f, 0.0013398874f, 0.00015353362f});
}

// libm's exp2 and tanh cannot be vectorised either. For floats, these are off by about an ulp at most.
inline float vector_exp2(float x) {
  constexpr float ROUNDER = 0x1.8p23f;
  const float clamped = x < -160 ? -160 : x > 160 ? 160 : x, shifted = clamped + ROUNDER, rest = clamped - (shifted - ROUNDER);
  const unsigned power = __float_as_uint(shifted) - __float_as_uint(ROUNDER) + 254;
  return small_exp2(rest) * __uint_as_float(power / 2 << 23) * __uint_as_float((power - power / 2) << 23);
}
inline double vector_exp2(double x) { return exp2(x); }
inline float vector_tanh(float x) {
  const float size = fabsf(x), square = x * x;
  const float series = horner(square, {-0.33333316f, 0.13332695f, -0.05389272f, 0.021452019f, -0.0076572266f, 0.0017369167f});
  const float far = 1 - 2 / (vector_exp(2 * size) + 1);
  return __builtin_copysignf(size < 0.75f ? fmaf(series * square, size, size) : far, x);
}

#define expf(x) vector_exp(x)
#define exp(x) vector_exp(x)
#define exp2f(x) ::vector_exp2(x)
#define exp2(x) ::vector_exp2(x)
#define tanhf(x) ::vector_tanh(x)

#define KGEN_EXPORT(kernel)                                                            \
  extern "C" void launch_##kernel(const unsigned long long* slots, int may_thread) {   \
    threaded = may_thread;                                                             \
    kgen_launch(kernel, slots);                                                        \
  }
