// The activations, in forms that stay accurate far into their tails.

//: elu
template <typename T>
__device__ inline T elu(T x) { return x > 0 ? x : expm1(x); }

//: sigmoid
template <typename T>
__device__ inline T sigmoid(T x) {
  const T small = exp(-fabs(x));
  return (x < 0 ? small : 1) / (1 + small);
}

//: silu
template <typename T>
__device__ inline T silu(T x) { return unfused_product(x, sigmoid(x)); }

//: softplus
template <typename T>
__device__ inline T softplus(T x) { return (x > 0 ? x : 0) + log1p(exp(-fabs(x))); }

//: gelu
template <typename T>
__device__ inline T gelu(T x) { return unfused_product(x / 2, erfc(x * T(-0.70710678118654752))); }
