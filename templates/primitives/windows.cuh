// Products whose windows slide over a tile in shared memory.
//
// A warp makes 16 runs of neighbouring places. Row i of its r-th fragment is place r of run i, so the fragment
// that one place reads at a tap is what its neighbour reads at the tap before.

//: ChunkedTile
// Each has eight channels of one point, and is a row of a matrix that tensor cores load.
template <typename T, int COUNT>
struct ChunkedTile {
  using Element = T;
  alignas(16) T values[COUNT][8];
  __device__ T* at(uint32 chunk, uint32 channel = 0) { return &values[chunk][channel]; }
};

//: WindowLine
// The last dimension of a tile. Points are stored by their residue, so that the same point of each run is
// the next chunk, on the next banks.
template <int RUN, int COUNT, int PLACES_APART, int TAPS_APART, int MARGIN, int RESIDUE_CHUNKS>
struct WindowLine {
  static constexpr int TAPS = COUNT, STEP = PLACES_APART, DILATION = TAPS_APART, PERIOD = RUN * STEP;
  __device__ static uint32 at(uint32 point) { return point % PERIOD * RESIDUE_CHUNKS + point / PERIOD; }
  // What place r of the first run reads at a tap.
  __device__ static uint32 at(int r, int tap) { return at(MARGIN + r * STEP + tap * DILATION); }
};

//: load_two_matrices shallow_mma
#ifdef __CUDACC__
// The first 16 lanes name their rows.
__device__ inline void load_two_matrices(uint32 (&words)[2], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1]) : "r"(shared_address(row)) : "memory");
}
// A warp adds a 16 x 8 product that is eight 16-bit floats deep.
template <typename T>
__device__ inline void shallow_mma(float* sums, const uint32 (&a)[2], uint32 b) {
#define MMA(types)                                                                                    \
  asm("mma.sync.aligned.m16n8k8.row.col." types " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) : "r"(a[0]), "r"(a[1]), "r"(b))
  if constexpr (T::INFINITY_BITS == 0x7c00) MMA("f32.f16.f16.f32");
  else MMA("f32.bf16.bf16.f32");
#undef MMA
}
#endif

//: WindowSlider
// Multiplies a warp's runs by its columns, which may be those of several groups. The tensor cores' own sums are
// truncated, so those of parts can be added up outside them.
template <typename Line, int GROUPS, int GROUP_CHUNKS, int COLUMN_CHUNKS, bool ADDS_OUTSIDE>
struct WindowSlider {
  // Adds all the taps of one or two lines of the windows.
  template <int LINES, int RUN, int SUMS, typename A, int A_PARTS, typename B, int B_PARTS>
  __device__ static void multiply(float (&sums)[RUN][SUMS], A (&windows)[A_PARTS], uint32 run_chunk,
                                  B (&weights)[B_PARTS], uint32 column_chunk) {
    uint32 rows[RUN][A_PARTS][2 * LINES], columns[B_PARTS][2];
    #pragma unroll
    for (int i = 0; i < GROUPS * Line::STEP; ++i) {
      const int group = i / Line::STEP;
      #pragma unroll
      for (int tap = i % Line::STEP; tap < Line::TAPS; tap += Line::STEP) {
        slide(rows, windows, run_chunk + group * GROUP_CHUNKS, tap);
        #pragma unroll
        for (int across = group * SUMS / GROUPS / 4; across < (group + 1) * SUMS / GROUPS / 4; ++across) {
          #pragma unroll
          for (int part = 0; part < B_PARTS; ++part) {
            load_two_matrices(columns[part], weights[part].at(column_chunk) + 8 * (across * 8 * COLUMN_CHUNKS + tap));
          }
          #pragma unroll
          for (int r = 0; r < RUN; ++r) add<typename A::Element>(&sums[r][across * 4], rows[r], columns);
        }
      }
    }
  }

  // On by STEP taps. Each place takes over a neighbour's fragment, if that is in its run.
  template <int RUN, int PARTS, int WORDS, typename Tile>
  __device__ static void slide(uint32 (&rows)[RUN][PARTS][WORDS], Tile (&windows)[PARTS], uint32 run_chunk, int tap) {
    #pragma unroll
    for (int i = 0; i < RUN * PARTS; ++i) {
      const int r = i / PARTS, part = i % PARTS, neighbour = r + Line::DILATION;
      const void* const row = windows[part].at(run_chunk) + 8 * Line::at(r, tap);
      if (tap >= Line::STEP && neighbour < RUN) copy_registers(rows[r][part], rows[neighbour % RUN][part]);
      else if constexpr (WORDS == 4) load_matrices<false>(rows[r][part], row);
      else load_two_matrices(rows[r][part], row);
    }
  }

  // The pairs of parts that reach into a float's precision, the smallest first.
  template <typename T, int A_PARTS, int WORDS, int B_PARTS>
  __device__ static void add(float* sums, const uint32 (&rows)[A_PARTS][WORDS], const uint32 (&columns)[B_PARTS][2]) {
    float own[4] = {};
    #pragma unroll
    for (int i = 8; i >= 0; --i) {
      const int a = i % 3, b = i / 3 - a;
      if (a >= A_PARTS || b < 0 || b >= B_PARTS) continue;
      if constexpr (WORDS == 4) mma<T, T>(ADDS_OUTSIDE ? own : sums, rows[a], columns[b][0], columns[b][1]);
      else shallow_mma<T>(ADDS_OUTSIDE ? own : sums, rows[a], columns[b][0]);
    }
    if constexpr (ADDS_OUTSIDE) {
      #pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += own[i];
    }
  }
};

//: Strip
// Some of a warp's sums on their way to the lanes that finish them.
template <int LINES, int PITCH>
struct Strip {
  alignas(16) float values[LINES][PITCH];
  // A line for each of eight columns.
  template <int RUN, int SUMS>
  __device__ void put_columns(const float (&sums)[RUN][SUMS], int strip) {
    const uint32 lane = threadIdx.x % 32;
    __syncwarp();
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      float run[RUN];
      #pragma unroll
      for (int r = 0; r < RUN; ++r) run[r] = sums[r][strip * 4 + i];
      store_shared(&values[lane % 4 * 2 + i % 2][(lane / 4 + i / 2 * 8) * RUN], run);
    }
    __syncwarp();
  }
  // A line for one place of each run.
  template <int RUN, int SUMS>
  __device__ void put_places(const float (&sums)[RUN][SUMS], int strip) {
    const uint32 lane = threadIdx.x % 32;
    __syncwarp();
    #pragma unroll
    for (int i = 0; i < SUMS; i += 2) {
      const float pair[2] = {sums[strip][i], sums[strip][i + 1]};
      store_shared(&values[lane / 4 + i % 4 * 4][i / 4 * 8 + lane % 4 * 2], pair);
    }
    __syncwarp();
  }
  template <int N>
  __device__ void get(float (&totals)[N], uint32 line, uint32 across) {
    const auto pack = load<N, N < 4 ? 4 * N : 16>(&values[line][across]);
    #pragma unroll
    for (int i = 0; i < N; ++i) totals[i] = pack[i];
  }
};
