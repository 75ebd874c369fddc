// Activations and other functions, in forms that stay accurate far into their tails.
// Where CUDA's own float function would keep a 16-bit map from its memory's speed, a shorter one stands here.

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

//: rough_sqrt
#ifdef __CUDACC__
// To within an ulp, for an x that is not subnormal.
__device__ inline float rough_sqrt(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

//: rough_log2
#ifdef __CUDACC__
// To within two ulps, for an x of 2 or more.
__device__ inline float rough_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

//: moderate_quotient
// The divisor is at least 1 and far from overflow, so one correction does all that a full division would.
template <typename T>
__device__ inline T moderate_quotient(T above, T below) {
  if constexpr (sizeof(T) == 8) {
    return above / below;
  } else {
    const float reciprocal = rough_reciprocal(below), guess = above * reciprocal;
    return fmaf(fmaf(-guess, below, above), reciprocal, guess);
  }
}

//: polynomial
// The constant term comes first.
template <typename... Higher>
__device__ inline float polynomial(float x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return constant;
  } else {
    return fmaf(polynomial(x, higher...), x, constant);
  }
}

//: sigmoid
template <typename T>
__device__ inline T sigmoid(T x) {
  const T small = exp(-fabs(x));
  return moderate_quotient<T>(x < 0 ? small : 1, 1 + small);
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
    const float series = polynomial(small, -0.49999648f, 0.33321324f, -0.24857163f, 0.19153653f,
                                    -0.13753799f, 0.07920449f, -0.030065764f, 0.0053648166f);
    return above + fmaf(series * small, small, small);
  }
}

//: gelu
__device__ inline double gelu(double x) { return unfused_product(x / 2, erfc(x * -0.70710678118654752)); }
// The normal distribution's tail is exp(-x * x / 2) times a smooth function of x / (x + 3).
__device__ inline float gelu(float x) {
  const float size = minimum(fabsf(x), 15.0f), reciprocal = rough_reciprocal(size + 3);
  const float smooth = polynomial(size * reciprocal, 1.5f, -2.0904803f, 1.0690144f, 0.20768745f, -0.26573107f,
                                  -0.089912936f, -0.03878161f, 0.1830765f, -0.076041885f);
  const float tail = unfused_product(smooth * reciprocal, exp2(size * size * -0.72134752f));
  return unfused_product(x, x < 0 ? tail : 1 - tail);
}

//: gelu_tanh
// x / (1 + 2 ** -(x * (A + B * x * x))). The tail would magnify the exponent's roundings, so they are carried along.
template <typename T>
__device__ inline T gelu_tanh(T x) {
  // A ends in zeros, which makes `A - factor` exact.
  constexpr T A = sizeof(T) == 8 ? 0x1.26aec21bce76p1 : 0x1.26aecp1, B = 0.1029432395800235;
  constexpr T REST_OF_A = sizeof(T) == 8 ? -2.977296208542741e-15 : 2.5136697e-07;
  constexpr T REST_OF_B = sizeof(T) == 8 ? -5.978177400718744e-18 : -2.0161985e-09;
  const T size = minimum(fabs(x), T(24)), square = unfused_product(size, size), factor = fma(B, square, A);
  const T rounding = fma(B, fma(size, size, -square), fma(B, square, A - factor));
  const T factor_error = rounding + fma(REST_OF_B, square, REST_OF_A);
  const T exponent = unfused_product(size, factor), error = fma(size, factor_error, fma(size, factor, -exponent));
  const T nearly = exp2(-exponent), small = fma(nearly, error * T(-0.6931471805599453), nearly);
  const T above = x < 0 ? -size * small : x;
  if constexpr (sizeof(T) == 8) {
    return above / (1 + small);
  } else {
    return unfused_product(above, rough_reciprocal(1 + small));
  }
}

//: mish
// tanh(log(1 + e)) is n / (n + 2), where n is e * (e + 2).
template <typename T>
__device__ inline T mish(T x) {
  const T e = exp(minimum(x, T(20))), n = fma(e, e, e + e);
  return unfused_product(maximum(x, T(-1000)), moderate_quotient(n, n + 2));
}

//: selu
template <typename T>
__device__ inline T selu(T x) { return unfused_product(elu(x), x > 0 ? T(1.0507009873554805) : T(1.7580993408473768)); }

//: hardsigmoid
template <typename T>
__device__ inline T hardsigmoid(T x) { return minimum(maximum(unfused_product(x + 3, 1 / T(6)), T(0)), T(1)); }

//: hardswish
template <typename T>
__device__ inline T hardswish(T x) { return unfused_product(maximum(x, T(-3)), hardsigmoid(x)); }

//: logaddexp
template <typename T>
__device__ inline T logaddexp(T a, T b) {
  const T high = maximum(a, b), low = minimum(a, b), gap = low - high;
  // What that subtraction lost, which exp would magnify. It is NaN beside an infinity.
  const T taken = gap - low, lost = (low - (gap - taken)) - (high + taken);
  const T term = softplus(a == b ? 0 : gap);
  return high + fma(term, fabs(lost) < 1 ? lost : 0, term);
}

//: hyperbolic_angle
// The angle whose sinh and cosh these are. From 2^60 they are equal, and `cosh` is 0 so that no sum overflows.
__device__ inline float hyperbolic_angle(float sinh, float cosh) {
  constexpr float LN2 = 0.6931472f;
  const float square = sinh * sinh;
  const float series = polynomial(square, -0.1666646f, 0.07494313f, -0.044103283f, 0.027867362f,
                                  -0.015677681f, 0.0061891964f, -0.001180559f);
  return sinh < 1 ? fmaf(series * square, sinh, sinh) : fmaf(rough_log2(sinh + cosh), LN2, sinh < 0x1p60f ? 0 : LN2);
}

//: arcsinh
__device__ inline double arcsinh(double x) { return asinh(x); }
__device__ inline float arcsinh(float x) {
  const float size = fabsf(x);
  return copysignf(hyperbolic_angle(size, size < 0x1p60f ? rough_sqrt(fmaf(x, x, 1)) : 0), x);
}

//: arccosh
__device__ inline double arccosh(double x) { return acosh(x); }
__device__ inline float arccosh(float x) {
  const bool is_huge = x >= 0x1p60f;
  const float angle = hyperbolic_angle(is_huge ? x : rough_sqrt(fmaf(x, x, -1)), is_huge ? 0 : x);
  return x < 1 ? NAN : angle;
}

//: arctanh
__device__ inline double arctanh(double x) { return atanh(x); }
__device__ inline float arctanh(float x) {
  const float size = fabsf(x), square = x * x;
  const float series = polynomial(square, 0.3333373f, 0.19978186f, 0.14669552f, 0.08241537f, 0.181779f);
  const float logarithm = rough_log2(size > 1 ? NAN : fmaf(size + size, rough_reciprocal(1 - size), 1));
  return copysignf(size < 0.5f ? fmaf(series * square, size, size) : unfused_product(logarithm, 0.3465736f), x);
}

//: complementary_erf
__device__ inline double complementary_erf(double x) { return erfc(x); }
// exp(-x * x) times a smooth function of x / (x + 2).
__device__ inline float complementary_erf(float x) {
  const float size = minimum(fabsf(x), 11.0f), reciprocal = rough_reciprocal(size + 2);
  const float twice = polynomial(size * reciprocal, 2.0f, -2.5135114f, 0.9727559f, 0.42633092f, -0.21793626f,
                                 -0.11303546f, -0.1658478f, 0.22221684f, -0.021376508f, -0.025467f);
  const float guess = twice * reciprocal;
  const float smooth = fmaf(fmaf(-guess, size, fmaf(-guess, 2, twice)), reciprocal, guess);
  const float square = unfused_product(size, size), corrected = fmaf(smooth, fmaf(-size, size, square), smooth);
  const float tail = unfused_product(exp(-square), corrected);
  return x < 0 ? 2 - tail : tail;
}
