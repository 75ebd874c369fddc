// Runs of small elements at any address, cut from the aligned pieces around them.

//: load_piece
#ifdef __CUDACC__
// Eight aligned bytes, of which only those from `begin` up to `end` are wanted.
__device__ inline uint2 load_piece(const char* piece, const char* begin, const char* end) {
  return __ldg(reinterpret_cast<const uint2*>(piece));
}
#endif

//: StraddlingPack load_straddling
// Every piece holds part of the run. The last may reach 7 bytes past it, which must be in the array.
template <typename T, int N>
struct StraddlingPack {
  static constexpr int PIECES = N * sizeof(T) / 8 + 1;
  uint32 words[2 * PIECES];
  uint32 address;
  __device__ T operator[](int i) const {
    const int word = i * sizeof(T) / 4;
    const bool later = address & 4;
    const uint32 low = later ? words[word + 1] : words[word], high = later ? words[word + 2] : words[word + 1];
    return element_in<T>(__funnelshift_r(low, high, address * 8), i);
  }
};
template <int N, typename T>
__device__ inline StraddlingPack<T, N> load_straddling(const T* memory) {
  StraddlingPack<T, N> pack;
  pack.address = reinterpret_cast<uint64>(memory);
  const char* const begin = reinterpret_cast<const char*>(memory);
  const char* const first = begin - pack.address % 8;
  #pragma unroll
  for (int i = 0; i < pack.PIECES; ++i) {
    uint2 piece = {};
    if (i < pack.PIECES - 1 || pack.address % 8) piece = load_piece(first + 8 * i, begin, begin + N * sizeof(T));
    pack.words[2 * i] = piece.x, pack.words[2 * i + 1] = piece.y;
  }
  return pack;
}
