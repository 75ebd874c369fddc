// The activations, in forms that stay accurate far into their tails.

//: elu
template <typename T>
__device__ inline T elu(T x) { return x > 0 ? x : expm1(x); }

//: rough_reciprocal
#ifdef __CUDACC__
// 1 / x to within an ulp, for a normal x.
__device__ inline float rough_reciprocal(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}
#endif

//: sigmoid
template <typename T>
__device__ inline T sigmoid(T x) {
  const T small = exp(-fabs(x)), above = x < 0 ? small : 1, below = 1 + small;
  if constexpr (sizeof(T) == 8) {
    return above / below;
  } else {
    // The divisor is between 1 and 2, so one correction does all that a full division would.
    const float reciprocal = rough_reciprocal(below), guess = above * reciprocal;
    return fmaf(fmaf(-guess, below, above), reciprocal, guess);
  }
}

//: silu
template <typename T>
__device__ inline T silu(T x) { return unfused_product(x, sigmoid(x)); }

//: softplus
template <typename T>
__device__ inline T softplus(T x) {
  const T small = exp(-fabs(x)), above = x > 0 ? x : 0;
  if constexpr (sizeof(T) == 8) {
    return above + log1p(small);
  } else {
    // Between 0 and 1, log1p needs no range reduction. This minimax polynomial is within 1.6 ulps.
    constexpr float TERMS[] = {-0.030065764f, 0.07920449f, -0.13753799f, 0.19153653f,
                               -0.24857163f, 0.33321324f, -0.49999648f};
    float series = 0.0053648166f;
    #pragma unroll
    for (int i = 0; i < 7; ++i) series = fmaf(series, small, TERMS[i]);
    return above + fmaf(series * small, small, small);
  }
}

//: gelu
template <typename T>
__device__ inline T gelu(T x) { return unfused_product(x / 2, erfc(x * T(-0.70710678118654752))); }
