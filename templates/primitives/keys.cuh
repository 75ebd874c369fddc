// Values as unsigned keys that sort in the language's order, with NaN above infinity.

//: Ordering
template <int BYTES> struct UnsignedOf { using Type = uint64; };
template <> struct UnsignedOf<1> { using Type = uint8; };
template <> struct UnsignedOf<2> { using Type = uint16; };
template <> struct UnsignedOf<4> { using Type = uint32; };

// The bits of infinity, or 0 for an integer.
template <typename T> __device__ constexpr auto infinity_bits(T*) -> decltype(T::INFINITY_BITS + 0ULL) { return T::INFINITY_BITS; }
__device__ constexpr uint64 infinity_bits(float*) { return 0x7f800000; }
__device__ constexpr uint64 infinity_bits(double*) { return 0x7ffULL << 52; }
__device__ constexpr uint64 infinity_bits(void*) { return 0; }

template <typename T, bool DESCENDING>
struct Ordering {
  using Bits = typename UnsignedOf<sizeof(T)>::Type;
  static constexpr Bits ALL = Bits(~0ULL), SIGN = ALL - ALL / 2, FLIP = DESCENDING ? ALL : 0;
  static constexpr Bits INFINITE = infinity_bits(static_cast<T*>(nullptr));

  static __device__ bool is_negative_zero(T x) { return INFINITE && bit_cast<Bits>(x) == SIGN; }
  static __device__ Bits key(T x, bool merge_zeros) {
    const Bits bits = bit_cast<Bits>(x);
    if constexpr (INFINITE) {
      // A negative float has all its bits flipped, and another only its sign. Whole words do that best.
      using Word = decltype(bits + 0u);
      constexpr int BELOW = 8 * (sizeof(Word) - sizeof(T));
      constexpr Word TOP = Word(SIGN) << BELOW;
      const Word word = Word(bits) << BELOW, negative = Word(0) - word / TOP;
      const Word ordered = (word ^ (negative | TOP)) + (merge_zeros && word == TOP);
      return ((word & ~TOP) > Word(INFINITE) << BELOW ? ~Word(0) : ordered) >> BELOW ^ FLIP;
    } else {
      return bits ^ (T(-1) < T(0) ? SIGN : 0) ^ FLIP;
    }
  }
  static __device__ T value(Bits key, bool negative_zero = false) {
    key ^= FLIP;
    if constexpr (INFINITE) {
      return bit_cast<T>(Bits(negative_zero ? SIGN : key & SIGN ? key ^ SIGN : ~key));
    } else {
      return T(Bits(key ^ (T(-1) < T(0) ? SIGN : 0)));
    }
  }
};

//: PlainKeys
template <typename T, bool DESCENDING, bool MERGE_ZEROS>
struct PlainKeys {
  using Order = Ordering<T, DESCENDING>;
  using Key = typename UnsignedOf<sizeof(T) == 8 ? 8 : 4>::Type;
  using Stored = typename Order::Bits;
  static __device__ Key last() { return Order::ALL; }
  static __device__ Key encode(T x, uint32) { return Order::key(x, MERGE_ZEROS); }
  static __device__ T value(Key key) { return Order::value(key); }
};

//: NarrowKeys
// A key of 8 or 16 bits, an index of 15, and a last bit that tells the two zeros apart.
template <typename T, bool DESCENDING>
struct NarrowKeys {
  using Order = Ordering<T, DESCENDING>;
  using Key = uint32;
  static __device__ Key last() { return ~0u; }
  static __device__ Key encode(T x, uint32 index) {
    return uint32(Order::key(x, true)) << 16 | index << 1 | Order::is_negative_zero(x);
  }
  static __device__ T value(Key key) { return Order::value(key >> 16, key & 1); }
  static __device__ int index(Key key) { return key >> 1 & 0x7fff; }
};

//: IndexedKeys WideKey
struct WideKey {
  uint64 high, low;
  __device__ bool operator<(WideKey other) const {
    return (high < other.high) | ((high == other.high) & (low < other.low));
  }
};

// A key and then its index, so that ties stay in order. The two zeros tie, and a last bit tells them apart.
template <typename T, bool DESCENDING, bool WIDE = sizeof(T) == 8>
struct IndexedKeys {
  using Order = Ordering<T, DESCENDING>;
  using Key = uint64;
  using Stored = Key;
  static __device__ Key last() { return ~0ULL; }
  static __device__ Key encode(T x, uint32 index) {
    return uint64(Order::key(x, true)) << 32 | (uint32(index) << 1 | Order::is_negative_zero(x));
  }
  static __device__ T value(Key key) { return Order::value(key >> 32, key & 1); }
  // No value that comes after this one has a key before `key`. For the last key, nothing comes after.
  static __device__ T bound(Key key) { return Order::value(key >> 32); }
  static __device__ int index(Key key) { return uint32(key) >> 1; }
};
template <typename T, bool DESCENDING>
struct IndexedKeys<T, DESCENDING, true> {
  using Order = Ordering<T, DESCENDING>;
  using Key = WideKey;
  using Stored = Key;
  static __device__ Key last() { return {~0ULL, ~0ULL}; }
  static __device__ Key encode(T x, uint32 index) {
    return {Order::key(x, true), uint32(index) << 1 | Order::is_negative_zero(x)};
  }
  static __device__ T value(Key key) { return Order::value(key.high, key.low & 1); }
  static __device__ T bound(Key key) { return Order::value(key.high); }
  static __device__ int index(Key key) { return uint32(key.low) >> 1; }
};
