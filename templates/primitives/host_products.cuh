// Products of tiles in the CPU's cache, and what lies between one and the next.

//: Vector VECTOR_BYTES VECTOR_LANES vector_at
// The processor's widest register. Compilers keep a block of these in registers, as they do not an array.
#ifdef __AVX512F__
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif
template <typename T>
constexpr int VECTOR_LANES = VECTOR_BYTES / sizeof(T);
template <typename T>
using Vector __attribute__((vector_size(VECTOR_BYTES))) = T;
template <typename T>
inline Vector<T>& vector_at(T* place) { return *reinterpret_cast<Vector<T>*>(place); }

//: interleave
// The first or the second halves of two vectors, an element of each in turn.
template <typename T, int HALF, int... L>
inline Vector<T> interleave(Vector<T> a, Vector<T> b) {
  if constexpr (sizeof...(L) < VECTOR_LANES<T>) {
    return interleave<T, HALF, L..., sizeof...(L)>(a, b);
  } else {
    return Vector<T>{(L % 2 ? b[(HALF * sizeof...(L) + L) / 2] : a[(HALF * sizeof...(L) + L) / 2])...};
  }
}

//: Lines
// A tile whose lines are an odd number of cache lines apart, so that they do not evict each other.
template <typename T, int HEIGHT, int WIDTH>
using Lines = T[HEIGHT][(WIDTH * sizeof(T) / 64 | 1) * 64 / sizeof(T)];

//: prefetch_run
// A prefetch may name any address.
template <typename T>
inline void prefetch_run(const T* first, int length) {
  for (int u = 0; u < length; u += 64 / sizeof(T)) __builtin_prefetch(first + u);
}

//: turn_lines
// Makes the first `length` elements of some lines the columns of a tile, from `column` on.
template <typename T, int PITCH, int HEIGHT, int WIDTH>
inline void turn_lines(T (*tile)[PITCH], int column, T (&lines)[HEIGHT][WIDTH], int length) {
  constexpr int N = VECTOR_LANES<T>;
  for (int line = 0; line < HEIGHT; line += N) {
    for (int first = 0; first < length; first += N) {
      Vector<T> square[2][N];
      #pragma GCC unroll 16
      for (int i = 0; i < N; ++i) square[0][i] = vector_at(&lines[line + i][first]);
      #pragma GCC unroll 4
      for (int round = 0; 1 << round < N; ++round) {
        #pragma GCC unroll 8
        for (int i = 0; i < N / 2; ++i) {
          const Vector<T> upper = square[round % 2][i], lower = square[round % 2][i + N / 2];
          square[1 - round % 2][2 * i] = interleave<T, 0>(upper, lower);
          square[1 - round % 2][2 * i + 1] = interleave<T, 1>(upper, lower);
        }
      }
      #pragma GCC unroll 16
      for (int i = 0; i < N; ++i) vector_at(&tile[first + i][column + line]) = square[__builtin_ctz(N) % 2][i];
    }
  }
}

//: Range
// Some of a tile's lines, or a part of a line.
struct Range {
  int from, until;
  Range(int from, int until) : from(from), until(until) {}
  bool is_empty() const { return from >= until; }
  bool has(int place) const { return (from <= place) & (place < until); }
  bool has(Range other) const { return from <= other.from && other.until <= until; }
  template <int LANES>
  Range in_vectors() const { return {from & -LANES, (until + LANES - 1) & -LANES}; }
};

//: RowSpans
// The columns that count for each of a tile's rows.
template <int ROWS>
struct RowSpans {
  int64 first[ROWS], end[ROWS];
  void set(int row, Span<int64> own) { first[row] = own.first, end[row] = own.end; }
  Span<int64> whole(int rows) const {
    Span<int64> span(0, 0);
    for (int row = 0; row < rows; ++row) span = span.with_rows({first[row], end[row]});
    return span;
  }
  // The part of a step that counts for one row.
  Range of(int row, int64 step_first, int length) const {
    return Range(min(max(first[row] - step_first, 0), length), min(max(end[row] - step_first, 0), length));
  }
  // The parts that count for any of some rows, and for all of them.
  struct Both {
    Range any, all;
  };
  Both of(Range rows, int64 step_first, int length) const {
    int any_from = length, any_until = 0, all_from = 0, all_until = length;
    for (int row = rows.from; row < rows.until; ++row) {
      const Range own = of(row, step_first, length);
      any_from = min(any_from, own.is_empty() ? length : own.from), any_until = max(any_until, own.is_empty() ? 0 : own.until);
      all_from = max(all_from, own.from), all_until = min(all_until, own.until);
    }
    return {{any_from, any_until}, {all_from, all_until}};
  }
};

//: Multiplication
// sums = sums * shares + a @ b, for each of whose lines `shares` has a factor. With no shares, sums = a @ b.
// The terms are added up in batches, each from 0, which keeps long sums accurate.
template <typename T>
struct Multiplication {
  static constexpr int N = VECTOR_LANES<T>, BATCH = 128, WIDEST = VECTOR_BYTES == 64 ? 4 : 2;
  T *sums, *a, *b;
  int64 sums_pitch, a_pitch, b_pitch;
  const T* shares;

  template <int SUMS, int A, int B>
  Multiplication(T (*sums)[SUMS], T (*a)[A], T (*b)[B], const T* shares = nullptr)
      : sums(*sums), a(*a), b(*b), sums_pitch(SUMS), a_pitch(A), b_pitch(B), shares(shares) {}

  // If it `skips`, a term whose `a` is -0 is left out, whatever its `b` is.
  __attribute__((noinline)) void run(int rows, Range columns, Range terms, bool skips = false) const {
    for (int first = terms.from; first < terms.until; first += BATCH) {
      const Range batch(first, min(first + BATCH, terms.until));
      if (skips) {
        strips<true, 1>(rows, columns.in_vectors<N>(), batch, first == terms.from);
      } else {
        strips<false, WIDEST>(rows, columns.in_vectors<N>(), batch, first == terms.from);
      }
    }
  }

  template <bool SKIPS, int ACROSS>
  void strips(int rows, Range columns, Range terms, bool is_first) const {
    for (; columns.from + ACROSS * N <= columns.until; columns.from += ACROSS * N) {
      blocks<SKIPS, SKIPS ? 1 : ACROSS == WIDEST ? 6 : 8, ACROSS>({0, rows}, columns.from, terms, is_first);
    }
    if constexpr (ACROSS > 1) strips<SKIPS, ACROSS / 2>(rows, columns, terms, is_first);
  }

  template <bool SKIPS, int DOWN, int ACROSS>
  void blocks(Range rows, int column, Range terms, bool is_first) const {
    for (; rows.from + DOWN <= rows.until; rows.from += DOWN) block<SKIPS, DOWN, ACROSS>(rows.from, column, terms, is_first);
    if constexpr (DOWN > 1) blocks<SKIPS, (DOWN > 4 ? 4 : 1), ACROSS>(rows, column, terms, is_first);
  }

  template <bool SKIPS, int DOWN, int ACROSS>
  void block(int row, int column, Range terms, bool is_first) const {
    Vector<T> own[DOWN * ACROSS] = {};
    const T* const factors = a + row * a_pitch;
    for (int64 term = terms.from; term < terms.until; ++term) {
      if (SKIPS && factors[term] == 0 && __builtin_signbit(factors[term])) continue;
      #pragma GCC unroll 24
      for (int i = 0; i < DOWN * ACROSS; ++i) {
        add_product(own[i], vector_at(b + term * b_pitch + column + i % ACROSS * N), factors[i / ACROSS * a_pitch + term]);
      }
    }
    T* const corner = sums + row * sums_pitch + column;
    if (shares || !is_first) {
      #pragma GCC unroll 24
      for (int i = 0; i < DOWN * ACROSS; ++i) {
        add_product(own[i], vector_at(corner + i / ACROSS * sums_pitch + i % ACROSS * N), is_first ? shares[row + i / ACROSS] : 1);
      }
    }
    #pragma GCC unroll 24
    for (int i = 0; i < DOWN * ACROSS; ++i) vector_at(corner + i / ACROSS * sums_pitch + i % ACROSS * N) = own[i];
  }

  static void add_product(Vector<T>& sum, Vector<T> vector, T factor) {
    Vector<T> result;
    #pragma omp simd
    for (int v = 0; v < N; ++v) result[v] = fma(vector[v], factor, sum[v]);
    sum = result;
  }
};

//: is_finite_tile
template <typename T, int PITCH>
inline bool is_finite_tile(T (*tile)[PITCH], int height, int width) {
  int has_others = 0;
  for (int line = 0; line < height; ++line) {
    #pragma omp simd reduction(| : has_others)
    for (int v = 0; v < width; ++v) has_others |= !(fabs(tile[line][v]) < INFINITY);
  }
  return !has_others;
}

//: line_maximum
// The largest of a running peak and some whole vectors of scores. It is NaN if any is.
template <typename T>
inline T line_maximum(T peak, T* scores, Range part) {
  using Bits = decltype(Vector<T>{} < Vector<T>{});
  const auto least = [](Vector<T> a, Vector<T> b) { return Vector<T>(Bits(a < b ? a : b) | Bits(b < a ? b : a)); };
  Vector<T> negated = -vector_at(scores + part.from);
  for (int u = part.from + VECTOR_LANES<T>; u < part.until; u += VECTOR_LANES<T>) negated = least(negated, -vector_at(scores + u));
  #pragma GCC unroll 4
  for (int lanes = VECTOR_LANES<T>; lanes > 1; lanes /= 2) {
    negated = least(interleave<T, 0>(negated, negated), interleave<T, 1>(negated, negated));
  }
  return maximum(peak, -negated[0]);
}

//: decayed
// 2 ** x for an x that is not positive, to within two ulps. It is 0 below the normal floats, which are slow to multiply.
inline float decayed(float x) {
  constexpr float ROUNDER = 0x1.8p23f + 127;
  const float shifted = x + ROUNDER, rest = x - (shifted - ROUNDER);
  return x < -126 ? 0 : small_exp2(rest) * __uint_as_float(__float_as_uint(shifted) << 23);
}
