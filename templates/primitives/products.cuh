// Tiles of a product's operands in shared memory, and the three ways to multiply them.
//
// A tile is SIDE rows or columns of the result, by DEPTH terms of its sums. Whichever way is used, a
// warp's share of the result is made of 16 x 32 pieces, and a lane holds 16 sums of each piece.

//: PaddedTile
// The padding spreads a row's terms over the memory banks.
template <typename T, int SIDE, int TERMS>
struct PaddedTile {
  static constexpr int DEPTH = TERMS;
  alignas(16) T values[DEPTH][SIDE + 4];
  __device__ T* at(uint32 side, uint32 depth) { return &values[depth][side]; }
};

//: SwizzledTile
// Panels of lines up to 128 bytes wide, whose 16-byte chunks are shuffled as the hardware expects.
template <typename T, int SIDE, int TERMS, bool ALONG_DEPTH>
struct SwizzledTile {
  using Element = T;
  static constexpr bool DEPTH_MAJOR = ALONG_DEPTH;
  static constexpr int DEPTH = TERMS, LINES = DEPTH_MAJOR ? SIDE : DEPTH, BYTES = SIDE * DEPTH * sizeof(T);
  static constexpr int WIDTH = BYTES / LINES % 128 == 0 ? 128 : BYTES / LINES % 64 == 0 ? 64 : 32;
  alignas(1024) uint8 bytes[BYTES];
  __device__ T* at(uint32 side, uint32 depth) {
    const uint32 line = DEPTH_MAJOR ? side : depth, byte = (DEPTH_MAJOR ? depth : side) * sizeof(T);
    const uint32 offset = byte / WIDTH * (LINES * WIDTH) + line * WIDTH + byte % WIDTH;
    return reinterpret_cast<T*>(bytes + (offset ^ (offset >> 3 & (WIDTH - 16))));
  }
};

//: multiply_add
__device__ inline float multiply_add(float a, float b, float sum) { return fmaf(a, b, sum); }
__device__ inline double multiply_add(double a, double b, double sum) { return fma(a, b, sum); }
__device__ inline int multiply_add(int a, int b, int sum) { return a * b + sum; }
template <typename A, typename B, typename Sum>
__device__ inline Sum multiply_add(A a, B b, Sum sum) { return uint64(a) * uint64(b) + uint64(sum); }

//: multiply_in_lanes
// Each lane multiplies four rows by four columns of every piece.
template <typename Sum, int DOWN, int SUMS, typename A, typename B>
__device__ inline void multiply_in_lanes(Sum (&sums)[DOWN][SUMS], A& a, B& b, int row, int column) {
  const int lane = threadIdx.x % 32;
  #pragma unroll
  for (int depth = 0; depth < A::DEPTH; ++depth) {
    #pragma unroll
    for (int down = 0; down < DOWN; ++down) {
      const auto rows = load<4, 16>(a.at(row + down * 16 + lane / 8 * 4, depth));
      #pragma unroll
      for (int across = 0; across < SUMS / 16; ++across) {
        const auto columns = load<4, 16>(b.at(column + across * 32 + lane % 8 * 4, depth));
        Sum* const piece = &sums[down][across * 16];
        #pragma unroll
        for (int i = 0; i < 16; ++i) piece[i] = multiply_add(rows[i / 4], columns[i % 4], piece[i]);
      }
    }
  }
}

//: load_fragment
// 16 rows or columns of a tile, 32 bytes deep.
template <typename Tile>
__device__ inline void load_fragment(uint32 (&words)[4], Tile& tile, int side, int depth) {
  const uint32 lane = threadIdx.x % 32, chunk = 16 / sizeof(typename Tile::Element);
  load_matrices<!Tile::DEPTH_MAJOR>(words, Tile::DEPTH_MAJOR ? tile.at(side + lane % 16, depth + lane / 16 * chunk)
                                                             : tile.at(side + (lane & 8), depth + lane / 16 * 8 + lane % 8));
}
//: multiply_in_warp
template <typename Sum, int DOWN, int SUMS, typename A, typename B>
__device__ inline void multiply_in_warp(Sum (&sums)[DOWN][SUMS], A& a, B& b, int row, int column) {
  #pragma unroll
  for (int depth = 0; depth < A::DEPTH; depth += 32 / sizeof(typename A::Element)) {
    uint32 rows[DOWN][4], columns[SUMS / 8][4];
    #pragma unroll
    for (int down = 0; down < DOWN; ++down) load_fragment(rows[down], a, row + down * 16, depth);
    #pragma unroll
    for (int across = 0; across < SUMS / 8; ++across) load_fragment(columns[across], b, column + across * 16, depth);
    #pragma unroll
    for (int i = 0; i < DOWN * SUMS; i += 4) {
      const uint32* const pair = &columns[i % SUMS / 8][i / 4 % 2];
      mma<typename A::Element, typename B::Element>(&sums[i / SUMS][i % SUMS], rows[i / SUMS], pair[0], pair[2]);
    }
  }
}

//: multiply_doubles_in_warp
template <int DOWN, int SUMS, typename A, typename B>
__device__ inline void multiply_doubles_in_warp(double (&sums)[DOWN][SUMS], A& a, B& b, int row, int column) {
  const int side = threadIdx.x % 32 / 4;
  #pragma unroll
  for (int first = 0; first < A::DEPTH; first += 4) {
    const int depth = first + threadIdx.x % 4;
    double rows[DOWN * 2], columns[SUMS / 4];
    #pragma unroll
    for (int i = 0; i < DOWN * 2; ++i) rows[i] = *a.at(row + i * 8 + side, depth);
    #pragma unroll
    for (int i = 0; i < SUMS / 4; ++i) columns[i] = *b.at(column + i * 8 + side, depth);
    #pragma unroll
    for (int i = 0; i < DOWN * SUMS; i += 4) {
      double_mma(&sums[i / SUMS][i % SUMS], rows[i / SUMS * 2], rows[i / SUMS * 2 + 1], columns[i % SUMS / 4]);
    }
  }
}

//: descriptor
// A tile from some point on, as wgmma names it: address, distances between panels and between
// groups of eight lines, and swizzle.
template <typename Tile>
__device__ inline uint64 descriptor(Tile& tile, int side, int depth) {
  constexpr uint64 SWIZZLE = Tile::WIDTH == 128 ? 1 : Tile::WIDTH == 64 ? 2 : 3;
  constexpr uint64 LAYOUT = Tile::LINES * Tile::WIDTH / 16 << 16 | uint64(8 * Tile::WIDTH / 16) << 32 | SWIZZLE << 62;
  const uint32 start = shared_address(&tile) % (1 << 18) / 16;
  return LAYOUT | (start + uint32(reinterpret_cast<uint8*>(tile.at(side, depth)) - tile.bytes) / 16);
}

//: multiply_in_warpgroup
// Starts the products, and does not wait. Without `add`, they replace the sums.
template <typename Sum, int DOWN, int SUMS, typename A, typename B>
__device__ inline void multiply_in_warpgroup(Sum (&sums)[DOWN][SUMS], A& a, B& b, int row, bool add = true) {
  #pragma unroll
  for (int depth = 0; depth < A::DEPTH; depth += 32 / sizeof(typename A::Element)) {
    #pragma unroll
    for (int down = 0; down < DOWN; ++down) {
      wgmma<typename A::Element, typename B::Element, A::DEPTH_MAJOR, B::DEPTH_MAJOR>(
          sums[down], descriptor(a, row + down * 64, depth), descriptor(b, 0, depth), add || depth > 0);
    }
  }
}

//: Fragment
// Where a lane's sums lie among its warp's. They come in runs along a row: four from the lanes' own
// arithmetic, and two from tensor cores. Going down, the warp's pieces are APART rows apart.
template <int RUN, int APART = 16>
struct Fragment {
  // A lane's rows and columns of each piece, and the neighbouring lanes that have the same rows.
  static constexpr int ROWS = RUN, COLUMNS = 16 / RUN, SHARERS = 2 * RUN;
  __device__ static uint32 row(int r) {
    const uint32 team = threadIdx.x % 32 / SHARERS;
    return r / ROWS * APART + (RUN == 4 ? team * 4 + r % ROWS : team + r % ROWS * 8);
  }
  __device__ static uint32 column(int u) { return (u / RUN * SHARERS + threadIdx.x % SHARERS) * RUN + u % RUN; }
  template <typename Sum, int DOWN, int SUMS>
  __device__ static Sum& at(Sum (&sums)[DOWN][SUMS], int r, int u) {
    return sums[r / ROWS][(u / RUN * ROWS + r % ROWS) * RUN + u % RUN];
  }
};

//: is_trusted_sum
// A sum that is not finite may have overflowed by its parts' scale, or an infinity may have met a part or a mask
// that is zero. A tiny one may have terms that plain arithmetic would round otherwise.
template <typename Sum>
__device__ inline bool is_trusted_sum(Sum sum) { return (sum == 0) | ((fabs(sum) >= 0x1p-90f) & (fabs(sum) < INFINITY)); }

//: redo_untrusted
// Takes the parts' scale out of the sums in a lane's columns FIRST to END, and has `exactly(r, u)` give those
// that cannot be trusted.
template <typename Own, int FIRST, int END, typename Sum, int DOWN, int SUMS, typename Exactly>
__device__ inline void redo_untrusted(Sum (&sums)[DOWN][SUMS], float scale, Exactly exactly) {
  constexpr int COLUMNS = END - FIRST, COUNT = DOWN * Own::ROWS * COLUMNS;
  const auto at = [&](int i) -> Sum& { return Own::at(sums, i / COLUMNS, FIRST + i % COLUMNS); };
  bool trusted = true;
  #pragma unroll
  for (int i = 0; i < COUNT; ++i) trusted &= is_trusted_sum(at(i) *= scale);
  #pragma unroll 1
  for (int wanted = trusted ? COUNT : 0; wanted < COUNT; ++wanted) {
    // Registers cannot be indexed, so each is tried.
    Sum sum = 0;
    #pragma unroll
    for (int i = 0; i < COUNT; ++i) sum = i == wanted ? at(i) : sum;
    if (is_trusted_sum(sum)) continue;
    sum = exactly(wanted / COLUMNS, wanted % COLUMNS);
    #pragma unroll
    for (int i = 0; i < COUNT; ++i) at(i) = i == wanted ? sum : at(i);
  }
  __syncwarp();
}

//: store_parts
// Splits floats into bfloat16 parts that add up to them exactly, largest first. The scale keeps each normal.
template <typename Tile, int PARTS, int N>
__device__ inline void store_parts(Tile (&parts)[PARTS], uint32 side, uint32 depth, float (&values)[N], float scale) {
  #pragma unroll
  for (float& value : values) value *= scale;
  #pragma unroll
  for (Tile& part : parts) {
    store_shared(part.at(side, depth), values);
    #pragma unroll
    for (int i = 0; i < N; i += 2) {
      const uint32 pair = bfloat16::pair(values[i], values[min(i + 1, N - 1)]);
      values[i] -= __uint_as_float(pair << 16);
      if (N > 1) values[min(i + 1, N - 1)] -= __uint_as_float(pair & 0xffff0000);
    }
  }
}

//: drop_first
// For a pack that had to start early. Zeros fill its end.
template <typename T, int N>
__device__ inline void drop_first(T (&values)[N], uint32 count) {
  if (count == 0) return;
  #pragma unroll
  for (int apart = 1; apart < N; apart *= 2) {
    #pragma unroll
    for (int i = 0; i < N; ++i) values[i] = !(count & apart) ? values[i] : i + apart < N ? values[(i + apart) % N] : T{};
  }
}

//: copy_registers
template <typename T>
__device__ inline void copy_registers(T& to, const T& from) { to = from; }
template <typename T, int N>
__device__ inline void copy_registers(T (&to)[N], const T (&from)[N]) {
  #pragma unroll
  for (int i = 0; i < N; ++i) copy_registers(to[i], from[i]);
}

//: add_sums
template <int DOWN, int SUMS>
__device__ inline void add_sums(float (&sums)[DOWN][SUMS], const float (&more)[DOWN][SUMS]) {
  #pragma unroll
  for (int i = 0; i < DOWN * SUMS; ++i) sums[i / SUMS][i % SUMS] += more[i / SUMS][i % SUMS];
}

//: pick_piece
// Piece `start + offset` of one product, whose ACROSS pieces are those from FIRST on in a lane's sums.
// Registers cannot be indexed, so each start is tried.
template <int BATCH, int FIRST, int ACROSS, typename Sum, int DOWN, int SUMS>
__device__ inline void pick_piece(Sum (&own)[16], const Sum (&sums)[DOWN][SUMS], int start, int offset) {
  #pragma unroll
  for (int piece = offset; piece < DOWN * ACROSS; piece += BATCH) {
    if (piece != offset && piece != start + offset) continue;
    #pragma unroll
    for (int i = 0; i < 16; ++i) own[i] = sums[piece / ACROSS][(FIRST + piece % ACROSS) * 16 + i];
  }
}

//: Piece
// A warp's 16 x 32 sums on their way to the lanes that finish them, in lines of WIDTH: rows, or columns.
template <typename Sum, int WIDTH>
struct Piece {
  alignas(16) Sum sums[512 / WIDTH][WIDTH];
  // Groups of four change places from line to line, so that no two lanes want one memory bank.
  __device__ Sum* at(uint32 line, uint32 across) { return &sums[line][(across ^ line * 8 ^ line % 2 * 4) % WIDTH]; }
  template <int RUN>
  __device__ void put(const Sum* own) {
    #pragma unroll
    for (int i = 0; i < 16; i += RUN) {
      const uint32 row = Fragment<RUN>::row(i / RUN % RUN), column = Fragment<RUN>::column(i / RUN / RUN * RUN);
      Sum run[RUN];
      #pragma unroll
      for (int j = 0; j < RUN; ++j) (WIDTH == 32 ? run[j] : *at(column + j, row)) = own[i + j];
      if (WIDTH == 32) store_shared(at(row, column), run);
    }
  }
  template <int N>
  __device__ void get(Sum (&values)[N], uint32 line, uint32 across) {
    constexpr int RUN = N < 4 ? N : 4, BYTES = RUN * sizeof(Sum);
    #pragma unroll
    for (int i = 0; i < N; i += RUN) {
      const auto run = load<RUN, BYTES < 16 ? BYTES : 16>(at(line, across + i));
      #pragma unroll
      for (int j = 0; j < RUN; ++j) values[i + j] = run[j];
    }
  }
};

//: store_if
#ifdef __CUDACC__
// A store with no branch around it, so that it overlaps with the next.
template <typename T, typename Value>
__device__ inline void store_if(bool wanted, T* memory, Value value) {
  const T stored = value;
  uint64 bits = 0;
  memcpy(&bits, &stored, sizeof(T));
#define STORE_IF(type, operand) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global." type " [%1], %2; }" ::"r"(int(wanted)), "l"(memory), operand)
  if constexpr (sizeof(T) == 1) STORE_IF("b8", "h"(uint16(bits)));
  if constexpr (sizeof(T) == 2) STORE_IF("b16", "h"(uint16(bits)));
  if constexpr (sizeof(T) == 4) STORE_IF("b32", "r"(uint32(bits)));
  if constexpr (sizeof(T) == 8) STORE_IF("b64", "l"(bits));
#undef STORE_IF
}
#endif

//: HeldResults store_from_shared
// A warp's 16-bit results, two to a register. They leave in strips of 16 x 64, whose rows are cache lines.
template <int STRIPS>
struct HeldResults {
  uint32 pairs[STRIPS * 16];
  // Registers cannot be indexed, so each strip is tried.
  template <typename Tile>
  __device__ void put(Tile& tile, int wanted) const {
    const uint32 lane = threadIdx.x % 32;
    #pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      if (strip != wanted) continue;
      #pragma unroll
      for (int i = 0; i < 16; ++i) {
        *reinterpret_cast<uint32*>(tile.at(lane / 4 + i % 2 * 8, i / 2 * 8 + lane % 4 * 2)) = pairs[strip * 16 + i];
      }
    }
  }
};
// 16 bytes. What is STREAMED is the first to leave the cache.
template <bool STREAMED>
__device__ inline void store_from_shared(void* memory, const void* shared) {
  const uint4 bytes = *static_cast<const uint4*>(shared);
  STREAMED ? __stcs(static_cast<uint4*>(memory), bytes) : __stwb(static_cast<uint4*>(memory), bytes);
}

//: TilePlace place_in_band
// Tiles go down bands of rows, so that those that run together share their operands in the cache.
struct TilePlace {
  uint32 row, column;
};
template <int BAND, typename Count>
__device__ inline TilePlace place_in_band(Count tile, Count rows, Count columns) {
  const Count top = tile / (BAND * columns) * BAND, inside = tile - top * columns, height = min(rows - top, Count(BAND));
  return {uint32(top + inside % height), uint32(inside / height)};
}

//: multiply_without_wgmma
#if defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM90_ALL)
// Built for sm_90 without the `a`, the same products in the same order go through the slower mma.sync.
template <typename Sum, int DOWN, int SUMS, typename A, typename B>
__device__ inline void multiply_without_wgmma(Sum (&sums)[DOWN][SUMS], A& a, B& b, int row, bool add = true) {
  #pragma unroll
  for (int i = 0; i < DOWN * SUMS; ++i) sums[i / SUMS][i % SUMS] = add ? sums[i / SUMS][i % SUMS] : 0;
  #pragma unroll
  for (int down = 0; down < DOWN; ++down) {
    multiply_in_warp(reinterpret_cast<Sum (&)[1][SUMS]>(sums[down]), a, b, row + down * 64 + threadIdx.x / 32 % 4 * 16, 0);
  }
}
template <int = 0>
__device__ inline void only_sync_warp() { __syncwarp(); }
#define multiply_in_warpgroup multiply_without_wgmma
#define begin_products only_sync_warp
#define commit_products only_sync_warp
#define await_products only_sync_warp
#define take_registers only_sync_warp
#define give_up_registers only_sync_warp
#endif
