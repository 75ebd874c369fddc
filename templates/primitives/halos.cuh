// Tiles with halos, and what lies past the ends of an array.

//: tile_at
template <typename Tile, typename Shared>
__device__ inline Tile& tile_at(Shared& shared, int offset) {
  return *reinterpret_cast<Tile*>(shared.bytes + offset);
}

//: never
// False, which the compiler cannot know.
__device__ inline bool never() {
  int zero = 0;
  asm volatile("" : "+r"(zero));
  return zero;
}

//: pad_edge
// a a a | a b c d | d d d
template <typename Index>
__device__ inline Index pad_edge(Index i, Index size) { return max(min(i, size - 1), Index(0)); }

//: pad_wrap
// b c d | a b c d | a b c
template <typename Index>
__device__ inline Index pad_wrap(Index i, Index size) {
  while (i < 0) i += size;
  while (i >= size) i -= size;
  return i;
}

//: pad_reflect
// d c b | a b c d | c b a
template <typename Index>
__device__ inline Index pad_reflect(Index i, Index size) {
  if (size == 1) return 0;
  while (!is_inside(i, size)) i = i < 0 ? -i : size - 1 - (i - (size - 1));
  return i;
}

//: pad_symmetric
// c b a | a b c d | d c b
template <typename Index>
__device__ inline Index pad_symmetric(Index i, Index size) {
  while (!is_inside(i, size)) i = i < 0 ? ~i : size - 1 - (i - size);
  return i;
}

//: TileSide is_at_border each_outside
// Where a tile starts along one side of an array, how long it is, and where the array ends.
// Results depend only on the indices from `low` to before `high`.
template <typename Index>
struct TileSide {
  Index first;
  int length;
  Index end, low = first, high = first + length;
  __device__ int cell(Index index) const { return max(min(index - first, Index(length)), Index(0)); }
};
template <typename Index, int N>
__device__ inline bool is_at_border(const TileSide<Index> (&sides)[N]) {
  bool found = false;
  #pragma unroll
  for (int d = 0; d < N; ++d) found |= (sides[d].first < 0) | (sides[d].first + sides[d].length > sides[d].end);
  return found;
}
// The block's threads share out the cells outside the array that results depend on, one slab for each side.
template <int THREADS, typename Index, int N, typename Visit>
__device__ inline void each_outside(const TileSide<Index> (&sides)[N], Visit visit) {
  #pragma unroll
  for (int d = 0; d < N; ++d) {
    const int from = sides[d].cell(sides[d].low), before = max(sides[d].cell(0) - from, 0);
    const int past = sides[d].cell(sides[d].end), depth = before + max(sides[d].cell(sides[d].high) - past, 0);
    int across = 1;
    #pragma unroll
    for (int e = 0; e < N; ++e) across *= e == d ? 1 : sides[e].length;
    #pragma unroll 1
    for (uint32 item = threadIdx.x; item < depth * across; item += THREADS) {
      int cell[N];
      uint32 rest = item;
      bool is_new = true;
      #pragma unroll
      for (int e = N - 1; e >= 0; --e) {
        if (e == d) continue;
        cell[e] = rest % sides[e].length, rest /= sides[e].length;
        is_new &= e > d || is_inside(sides[e].first + cell[e], sides[e].end);
      }
      cell[d] = rest < before ? from + rest : past + rest - before;
      if (is_new) visit(cell);
    }
  }
}

//: store_words
// Into a tile.
template <int ALIGNMENT, typename T, int WORDS>
__device__ inline void store_words(T* tile, const uint32 (&words)[WORDS]) {
  #pragma unroll
  for (int i = 0; i < WORDS * 4 / ALIGNMENT; ++i) {
    if constexpr (ALIGNMENT == 16) {
      reinterpret_cast<uint4*>(tile)[i] = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    } else if constexpr (ALIGNMENT == 8) {
      reinterpret_cast<uint2*>(tile)[i] = {words[2 * i], words[2 * i + 1]};
    } else {
      reinterpret_cast<uint32*>(tile)[i] = words[i];
    }
  }
}

//: clear_piece
// What results need of it is padded later. The rest must not be left to chance, since patches read it.
template <int BYTES, typename T>
__device__ inline void clear_piece(T* tile) {
  const uint32 zeros[BYTES / 4] = {};
  store_words<BYTES>(tile, zeros);
}

//: store_in_tile
// An array or a pack of N elements.
template <int N, int ALIGNMENT, typename T, typename Values>
__device__ inline void store_in_tile(T* tile, const Values& values) {
  T elements[N];
  #pragma unroll
  for (int i = 0; i < N; ++i) elements[i] = values[i];
  uint32 words[N * sizeof(T) / 4];
  memcpy(words, elements, sizeof words);
  store_words<ALIGNMENT>(tile, words);
}
template <int N, int ALIGNMENT, typename T>
__device__ inline void store_in_tile(T* tile, const Pack<T, N>& pack) { store_words<ALIGNMENT>(tile, pack.words); }

//: Bytes
// One instruction picks each, and gives an int that converts to a float at the full rate.
template <int N>
struct Bytes : Pack<uint8, N> {
  Bytes() = default;
  __device__ Bytes(Pack<uint8, N> pack) : Pack<uint8, N>(pack) {}
  __device__ int operator[](int i) const { return __byte_perm(this->words[i / 4], 0, 0x4440 + i % 4); }
};

//: pair_of
// Two bytes of a line, each repeated to fill 16 bits.
template <int N>
__device__ inline int pair_of(const Pack<uint8, N>& line, int i, int apart) {
  const int j = i + apart;
  return __byte_perm(line.words[i / 4], line.words[j / 4], i % 4 * 0x11 + (4 + j % 4) * 0x1100);
}

//: minimum_of_pairs
__device__ inline int minimum_of_pairs(int a, int b) { return __vminu2(a, b); }
//: maximum_of_pairs
__device__ inline int maximum_of_pairs(int a, int b) { return __vmaxu2(a, b); }

//: unpaired
// The first bytes of all the pairs, and then the second.
template <int N>
__device__ inline Pack<uint8, 2 * N> unpaired(const int (&pairs)[N]) {
  Pack<uint8, 2 * N> line;
  #pragma unroll
  for (int i = 0; i < N; i += 4) {
    const uint32 low = __byte_perm(pairs[i], pairs[i + 1], 0x6240), high = __byte_perm(pairs[i + 2], pairs[i + 3], 0x6240);
    line.words[i / 4] = __byte_perm(low, high, 0x5410);
    line.words[(N + i) / 4] = __byte_perm(low, high, 0x7632);
  }
  return line;
}
template <int ALIGNMENT, int N>
__device__ inline void store(uint8* memory, const Pack<uint8, N>& line) {
  store<ALIGNMENT>(reinterpret_cast<uint32*>(memory), line.words);
}
