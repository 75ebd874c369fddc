// What lies between a product and the next one, which takes its results from registers.

//: Steps
// A tile's steps in order. In a full one, every column counts for every row.
template <int COLUMNS, typename Count>
struct Steps {
  Count column, end, full_first, full_end;

  __device__ bool exists() const { return column < end; }
  __device__ bool is_full() const { return (full_first <= column) & (column + COLUMNS <= full_end); }
  __device__ void advance() { column += COLUMNS; }
};

//: Mark EMPTY_STEP PARTIAL_STEP FULL_STEP
enum Mark : uint8 { EMPTY_STEP, PARTIAL_STEP, FULL_STEP };

//: MarkedSteps
// The same without the steps that are marked empty. A whole warp goes through them together.
template <int COLUMNS, typename Count>
struct MarkedSteps : Steps<COLUMNS, Count> {
  using Bounded = Steps<COLUMNS, Count>;
  using Bounded::column;
  using Bounded::end;
  const uint8* marks;
  // The marks of the 32 steps before `later` are in these two words.
  Count later;
  uint32 pending = 0, full = 0;

  __device__ MarkedSteps(Bounded steps, const uint8* marks) : Bounded(steps), marks(marks), later(steps.column) { advance(); }
  __device__ bool exists() const { return pending; }
  __device__ bool is_full() const { return Bounded::is_full() & bool(full & pending & -pending); }
  __device__ void advance() {
    for (pending &= pending - 1; !pending && later < end; later += 32 * COLUMNS) {
      const Count own = later + threadIdx.x % 32 * COLUMNS;
      const uint8 mark = own < end ? marks[own / COLUMNS] : EMPTY_STEP;
      pending = __ballot_sync(0xffffffff, mark != EMPTY_STEP), full = __ballot_sync(0xffffffff, mark == FULL_STEP);
    }
    column = later - (33 - __ffs(pending)) * COLUMNS;
  }
};

//: own_element
// What a staged tile has for a lane's column `u` of a row. Neighbours come in one load.
template <typename Tile>
__device__ inline typename Tile::Element own_element(Tile& tile, uint32 row, int u) {
  struct alignas(2 * sizeof(typename Tile::Element)) Two { typename Tile::Element elements[2]; };
  const Two two = *reinterpret_cast<Two*>(tile.at(row, Fragment<2>::column(u - u % 2)));
  return two.elements[u % 2];
}

//: ColumnLine
// A value for each of a step's columns. Those of one lane lie together, and come four to a load.
template <int COLUMNS>
struct ColumnLine {
  struct alignas(16) Four { float values[4]; } fours[COLUMNS / 16][4];

  __device__ float& at(uint32 column) { return fours[column / 16][column / 2 % 4].values[column / 8 % 2 * 2 + column % 2]; }
  __device__ float own(int u) const {
    const Four four = fours[u / 4][threadIdx.x % 4];
    return four.values[u % 4];
  }
};

//: turned_tile
// The same bytes, as the factor of a product that sums along their other side.
template <typename T, int SIDE, int DEPTH, bool ALONG_DEPTH>
__device__ inline auto& turned_tile(SwizzledTile<T, SIDE, DEPTH, ALONG_DEPTH>& tile) {
  return reinterpret_cast<SwizzledTile<T, DEPTH, SIDE, !ALONG_DEPTH>&>(tile);
}

//: Widened widened
// A tile of float8, as the factor of a 16-bit product. Each lane widens its own elements of a fragment.
template <typename Half, typename Tile>
struct Widened {
  using Element = Half;
  static constexpr int DEPTH = Tile::DEPTH;
  Tile narrow;
};
template <typename Half, typename Tile>
__device__ inline auto& widened(Tile& tile) { return reinterpret_cast<Widened<Half, Tile>&>(tile); }
template <typename Half, typename Tile>
__device__ inline void load_fragment(uint32 (&words)[4], Widened<Half, Tile>& tile, int side, int depth) {
  #pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32 line = side + i % 2 * 8 + threadIdx.x % 32 / 4, term = depth + i / 2 * 8 + threadIdx.x % 4 * 2;
    const uint16 bits = Tile::DEPTH_MAJOR ? *reinterpret_cast<uint16*>(tile.narrow.at(line, term))
                                          : tile.narrow.at(line, term)->bits | tile.narrow.at(line, term + 1)->bits << 8;
    words[i] = widen_float8s<Half, typename Tile::Element>(bits);
  }
}

//: erase_terms
// A warp zeroes a tile's terms from `first` on.
template <typename Tile>
__device__ inline void erase_terms(Tile& tile, uint32 first) {
  constexpr uint32 SIDE = Tile::BYTES / sizeof(typename Tile::Element) / Tile::DEPTH;
  constexpr uint32 LENGTH = Tile::DEPTH_MAJOR ? Tile::DEPTH : SIDE;
  #pragma unroll 1
  for (uint32 item = (Tile::DEPTH_MAJOR ? 0 : first * SIDE) + threadIdx.x % 32 * 8; item < SIDE * Tile::DEPTH; item += 32 * 8) {
    const uint32 along = item % LENGTH, line = item / LENGTH;
    bool kept[8];
    #pragma unroll
    for (int v = 0; v < 8; ++v) kept[v] = Tile::DEPTH_MAJOR && along + v < first;
    erase(Tile::DEPTH_MAJOR ? tile.at(line, along) : tile.at(along, line), kept);
  }
}

//: Decay
// Exponentials against a row's running peak, in base 2. Until the row has a peak, they are taken against 0.
// If FUSED, one instruction scales a score and shifts it, and all of them are off by the factor `excess`.
template <bool FUSED>
struct Decay {
  float base, rate;

  __device__ Decay(float peak, float rate) : base(peak == -INFINITY ? 0 : peak), rate(rate) {}
  __device__ float shift() const { return unfused_product(base, rate); }
  __device__ float of(float score) const { return quick_exp2(FUSED ? fmaf(score, rate, -shift()) : (score - base) * rate); }

  // What brings a sum up to date that was taken against an earlier peak.
  __device__ float since(float peak) const { return FUSED ? quick_exp2(unfused_product(peak, rate) - shift()) : of(peak); }
  __device__ float without_excess() const { return quick_exp2(-fmaf(base, rate, -shift())); }
  // With a larger shift, the excess could take a weight out of range.
  __device__ bool is_near() const { return !(fabsf(shift()) > 0x1p22f); }
};

//: divide_loosely
// For a weight whose last bits are left open.
__device__ inline float divide_loosely(float weight, float reciprocal, bool& is_exact) {
  is_exact &= fabsf(reciprocal) < INFINITY;
  return weight * reciprocal;
}

//: quick_tanh
#ifdef __CUDACC__
// To within two ulps, like CUDA's, but it reaches 1 with no test.
__device__ inline float quick_tanh(float x) {
  const float square = x * x;
  const float series = fmaf(fmaf(fmaf(0.015612472f, square, -0.05221171f), square, 0.13313115f), square, -0.33332598f);
  float share = quick_exp2(fabsf(x) * 2.88539008f) + 1;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(share));
  float result = fmaf(fmaf(series, square, 0), x, x);
  // Given a plain choice, the compiler loads the constants again on each side of it.
  asm("{ .reg .pred far; setp.ge.f32 far, %1, 0.6; selp.f32 %0, %2, %0, far; }"
      : "+f"(result) : "f"(fabsf(x)), "f"(copysignf(fmaf(share, -2, 1), x)));
  return result;
}
#endif

//: row_maximum
// The largest of a running peak, a lane's scores, and those of the three lanes that share its row.
template <typename T, int N>
__device__ inline T row_maximum(T peak, const T (&scores)[N]) {
  T other = scores[0];
  #pragma unroll
  for (int u = 1; u < N; ++u) (u % 2 ? peak : other) = maximum(u % 2 ? peak : other, scores[u]);
  return combine_in_warp(maximum(peak, other), [](T a, T b) { return maximum(a, b); }, 4);
}

//: clear_sums
template <typename Sum, int DOWN, int SUMS>
__device__ inline void clear_sums(Sum (&sums)[DOWN][SUMS]) {
  #pragma unroll
  for (int i = 0; i < DOWN * SUMS; ++i) sums[i / SUMS][i % SUMS] = 0;
}

//: collect_runs run_column
// The four lanes of a row trade their pairs of sums, so that each has runs of RUN neighbours to store.
template <int RUN, int DOWN, int SUMS>
__device__ inline void collect_runs(float (&sums)[DOWN][SUMS]) {
  #pragma unroll
  for (int apart = 1; apart < RUN / 2; apart *= 2) {
    const bool is_later = threadIdx.x & apart;
    #pragma unroll
    for (int i = 0; i < DOWN * SUMS; ++i) {
      if (i % SUMS / 4 & apart) continue;
      float &first = sums[i / SUMS][i % SUMS], &second = sums[i / SUMS][i % SUMS + 4 * apart];
      const float traded = shuffle(is_later ? first : second, threadIdx.x % 32 ^ apart);
      first = is_later ? traded : first;
      second = is_later ? second : traded;
    }
  }
}
// The column where the run starts that is then the lane's sums from `u` on.
template <int RUN>
__device__ inline uint32 run_column(int u) {
  return (u / 2 + threadIdx.x % (RUN / 2)) * 8 + threadIdx.x % 4 / (RUN / 2) * RUN;
}

//: scale_row
template <typename Sum, int DOWN, int SUMS, typename Factor>
__device__ inline void scale_row(Sum (&sums)[DOWN][SUMS], int r, Factor factor) {
  #pragma unroll
  for (int u = 0; u < SUMS / 2; ++u) Fragment<2>::at(sums, r, u) *= factor;
}

//: is_finite_row
template <int DOWN, int SUMS>
__device__ inline bool is_finite_row(float (&sums)[DOWN][SUMS], int r) {
  bool is_finite = true;
  #pragma unroll
  for (int u = 0; u < SUMS / 2; ++u) is_finite &= fabsf(Fragment<2>::at(sums, r, u)) < INFINITY;
  return is_finite;
}

//: unscale_parts
// Takes the parts' scale out of their sums, and says whether all of those can be trusted.
template <int DOWN, int SUMS>
__device__ inline bool unscale_parts(float (&sums)[DOWN][SUMS], float scale) {
  bool trusted = true;
  #pragma unroll
  for (int i = 0; i < DOWN * SUMS; ++i) trusted &= is_trusted_sum(sums[i / SUMS][i % SUMS] *= scale);
  return trusted;
}

//: pack_weights
// A lane's sums lie just as the next product wants its first factor: two to a word, and four words for 16 terms.
template <typename T, int DOWN, int STEPS>
__device__ inline void pack_weights(uint32 (&words)[DOWN][STEPS][4], const float (&weights)[DOWN][STEPS * 8]) {
  #pragma unroll
  for (int i = 0; i < DOWN * STEPS * 4; ++i) {
    const float* const pair = &weights[i / (STEPS * 4)][i % (STEPS * 4) * 2];
    words[i / (STEPS * 4)][i / 4 % STEPS][i % 4] = T::pair(pair[0], pair[1]);
  }
}

//: pack_weight_parts
// The same as bfloat16 parts that add up to the weights exactly, largest first. The scale keeps each normal.
template <int PARTS, int DOWN, int STEPS>
__device__ inline void pack_weight_parts(uint32 (&words)[PARTS][DOWN][STEPS][4], float (&weights)[DOWN][STEPS * 8], float scale) {
  constexpr int SUMS = STEPS * 8;
  #pragma unroll
  for (int i = 0; i < DOWN * SUMS; ++i) weights[i / SUMS][i % SUMS] *= scale;
  #pragma unroll
  for (auto& part : words) {
    pack_weights<bfloat16>(part, weights);
    #pragma unroll
    for (int i = 0; i < DOWN * SUMS; ++i) {
      const uint32 pair = part[i / SUMS][i % SUMS / 8][i % 8 / 2];
      weights[i / SUMS][i % SUMS] -= __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
    }
  }
}

//: load_words
// A warp's 16 rows of a tile, as a product takes its first factor from registers.
template <int STEPS, typename Tile>
__device__ inline void load_words(uint32 (&words)[1][STEPS][4], Tile& tile, int row) {
  #pragma unroll
  for (int step = 0; step < STEPS; ++step) load_fragment(words[0][step], tile, row, step * 16);
}

//: await_turn pass_turn
#ifdef __CUDACC__
// Each of two warpgroups waits until the other passes it the turn. No result depends on that order.
__device__ inline void await_turn(uint32 group) { asm volatile("bar.sync %0, 256;" ::"r"(group + 1) : "memory"); }
__device__ inline void pass_turn(uint32 group) { asm volatile("bar.arrive %0, 256;" ::"r"(group + 1) : "memory"); }
#endif

//: multiply_words_in_warp
template <int DOWN, int SUMS, int STEPS, typename B>
__device__ inline void multiply_words_in_warp(float (&sums)[DOWN][SUMS], const uint32 (&words)[DOWN][STEPS][4], B& b, int depth = 0) {
  #pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    #pragma unroll
    for (int across = 0; across < SUMS / 8; ++across) {
      uint32 columns[4];
      load_fragment(columns, b, across * 16, depth + step * 16);
      #pragma unroll
      for (int i = 0; i < DOWN * 2; ++i) {
        mma<typename B::Element, typename B::Element>(&sums[i / 2][across * 8 + i % 2 * 4], words[i / 2][step], columns[i % 2], columns[i % 2 + 2]);
      }
    }
  }
}

//: multiply_words_in_warpgroup
// Starts the products, and does not wait. Without `add`, they replace the sums.
template <int SUMS, int STEPS, typename B>
__device__ inline void multiply_words_in_warpgroup(float (&sums)[1][SUMS], const uint32 (&words)[1][STEPS][4], B& b, bool add = true, int depth = 0) {
  #pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    wgmma_from_registers<typename B::Element, B::DEPTH_MAJOR>(sums[0], words[0][step], descriptor(b, 0, depth + step * 16), add || step > 0);
  }
}

//: multiply_words_without_wgmma
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
template <int SUMS, int STEPS, typename B>
__device__ inline void multiply_words_without_wgmma(float (&sums)[1][SUMS], const uint32 (&words)[1][STEPS][4], B& b, bool add = true, int depth = 0) {
  #pragma unroll
  for (float& sum : sums[0]) sum = add ? sum : 0;
  multiply_words_in_warp(sums, words, b, depth);
}
#define multiply_words_in_warpgroup multiply_words_without_wgmma
#endif
