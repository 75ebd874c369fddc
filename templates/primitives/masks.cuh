// What a mask leaves of a tile, and the sharing out of tiles that take different times.

//: Span
// What a mask leaves of an axis for some rows. It keeps nothing outside [first, end) for any of them, and
// everything in [full_first, full_end) for all. So a stretch of the axis is empty, full or partial.
template <typename Index>
struct Span {
  Index first, end, full_first, full_end;
  // For one row.
  __device__ Span(Index start, Index stop, bool holds = true) {
    constexpr Index FAR = ~uint64(0) >> (65 - 8 * sizeof(Index));
    holds &= start < stop;
    first = full_first = holds ? start : FAR;
    end = full_end = holds ? stop : 0;
  }
  // For the same rows, under another mask too.
  __device__ void operator&=(Span other) {
    first = max(first, other.first), end = min(end, other.end);
    full_first = max(full_first, other.full_first), full_end = min(full_end, other.full_end);
  }
  // For the rows of both.
  __device__ Span with_rows(Span other) const {
    other.first = min(first, other.first), other.end = max(end, other.end);
    other.full_first = max(full_first, other.full_first), other.full_end = min(full_end, other.full_end);
    return other;
  }
  __device__ bool is_empty(Index start, Index length) const { return (end <= start) | (first - start >= length); }
  __device__ bool is_full(Index start, Index stop) const { return (full_first <= start) & (stop <= full_end); }
};

//: survey
// The span of a tile's rows together, from that of each. A whole warp calls it, and every lane gets it.
template <int ROWS, typename OfRow>
__device__ inline auto survey(OfRow of_row) {
  using Found = decltype(of_row(0));
  Found span = of_row(threadIdx.x % 32 % ROWS);
  #pragma unroll
  for (int row = 32; row < ROWS; row += 32) span = span.with_rows(of_row(row + threadIdx.x % 32));
  return shuffle(combine_in_warp(span, [](Found a, Found b) { return a.with_rows(b); }, 32), 0);
}

//: Stretch stretch_of
// The steps of DEPTH that cover a span, from a multiple of ALIGNMENT. Several blocks take even parts of them.
template <typename Index>
struct Stretch {
  Index first, steps;
};
template <int DEPTH, int ALIGNMENT, typename Index>
__device__ inline Stretch<Index> stretch_of(Span<Index> span, Index part = 0, Index parts = 1) {
  if (span.end <= span.first) return {0, 0};
  const Index first = span.first & -ALIGNMENT, steps = (span.end - first + DEPTH - 1) / DEPTH;
  const Index share = (steps + parts - 1) / parts, before = min(part * share, steps);
  return {first + before * DEPTH, min(share, steps - before)};
}

//: erase
// Zeroes the elements that are not kept, among 16 bytes of shared memory.
template <typename T, int N>
__device__ inline void erase(T* shared, const bool (&kept)[N]) {
  bool any = false, all = true;
  uint32 words[4] = {};
  #pragma unroll
  for (int i = 0; i < 16; ++i) {
    const bool own = kept[i / sizeof(T)];
    any |= own, all &= own, words[i / 4] |= own ? 0xffu << i % 4 * 8 : 0;
  }
  if (all) return;
  uint4& pack = *reinterpret_cast<uint4*>(shared);
  const uint4 old = any ? pack : uint4{};
  pack = {old.x & words[0], old.y & words[1], old.z & words[2], old.w & words[3]};
}

//: meet
// Waits for the other warps that the barrier counts, and lets the tensor cores see what they have written.
__device__ inline void meet(Barrier& barrier, uint32& lap) {
  fence_for_async();
  __syncwarp();
  if (threadIdx.x % 32 == 0) arrive(barrier);
  await_phase(barrier, lap);
  __syncwarp();
  lap ^= 1;
}

//: Tickets
// One thread draws a number for its block, and each warp takes it. The grid's last draw clears the counter.
struct Tickets {
  Barrier posted, taken;
  uint32 number;
  __device__ void start(int warps) { start_barrier(posted, 1), start_barrier(taken, 32 * warps); }
  __device__ uint32 next(uint32& lap, uint32* counter, uint32 draws, bool is_drawer) {
    if (is_drawer) {
      const uint32 drawn = atomicInc(counter, draws - 1);
      await_phase(taken, lap ^ 1);
      number = drawn;
      arrive(posted);
    }
    __syncwarp();
    await_phase(posted, lap);
    const uint32 own = __shfl_sync(0xffffffff, number, 0);
    arrive(taken);
    lap ^= 1;
    return own;
  }
};

//: first_where
// The first of `count` points at which a test holds, if it holds at all later ones.
template <typename Test>
__device__ inline uint32 first_where(uint32 count, Test holds) {
  uint32 first = 0;
  while (first < count) {
    const uint32 middle = (first + count) / 2;
    if (holds(middle)) {
      count = middle;
    } else {
      first = middle + 1;
    }
  }
  return first;
}

//: RowGroups
// Cuts rows into tiles that start where a section's rows do, so that each tile takes one section whole.
// If the sections' rows overlap or are out of order, all rows are one group, which may take any section.
template <int MOST_SECTIONS, int ROWS>
struct RowGroups {
  // Group 2 * s + 1 has the rows of section s, and the groups between have none's.
  int starts[2 * MOST_SECTIONS + 2], tiles_before[2 * MOST_SECTIONS + 2];
  uint32 disordered[32], groups;
  struct Tile {
    uint32 first_row, end_row, first_section, end_section;
  };
  __device__ void set(uint32 section, int start, int stop) { starts[2 * section + 1] = start, starts[2 * section + 2] = stop; }
  // The whole block calls it once each section is set. It gives the number of tiles.
  __device__ uint32 count_tiles(uint32 sections, int rows, uint32 warps, bool is_ordered) {
    const uint32 lane = threadIdx.x % 32, last = 2 * sections + 1, votes = __ballot_sync(0xffffffff, !is_ordered);
    if (lane == 0) disordered[threadIdx.x / 32] = votes;
    if (threadIdx.x == 0) starts[0] = 0, starts[last] = rows;
    __syncthreads();
    if (threadIdx.x < 32) {
      is_ordered = lane >= warps || !disordered[lane];
      for (uint32 lead = 0, before = 0; lead <= last; lead += 32) {
        const uint32 group = lead + lane;
        const int length = group < last ? starts[group + 1] - starts[group] : 0;
        const uint32 own = uint32(length + ROWS - 1) / ROWS;
        const uint32 through = before + scan_in_warp<32>(own, [](uint32 a, uint32 b) { return a + b; });
        if (group <= last) tiles_before[group] = through - own;
        is_ordered &= length >= 0, before = shuffle(through, 31);
      }
      is_ordered = !__ballot_sync(0xffffffff, !is_ordered);
      __syncwarp();
      if (lane == 0) groups = is_ordered ? last : 1;
      if (lane == 0 && !is_ordered) starts[1] = rows, tiles_before[1] = (rows + ROWS - 1) / ROWS;
    }
    __syncthreads();
    return shuffle(tiles_before[groups], 0);
  }
  __device__ Tile tile(int number, uint32 sections) const {
    const uint32 group = shuffle(first_where(groups, [&](uint32 g) { return tiles_before[g + 1] > number; }), 0);
    const uint32 first_row = starts[group] + (number - tiles_before[group]) * ROWS;
    return {first_row, uint32(starts[group + 1]), group / 2, groups > 1 ? (group + 1) / 2 : sections};
  }
};

//: hidden_zero
#ifdef __CUDACC__
// 0, but the compiler cannot tell that, nor that it is the same every time.
__device__ inline uint32 hidden_zero() {
  uint32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane - threadIdx.x % 32;
}
#endif

//: Unhoisted
// A tile whose addresses are worked out where they are used. Kept across loops, they would take the
// registers that a mask needs.
template <typename Tile>
struct Unhoisted {
  Tile& tile;
  uint32 zero;
  __device__ auto* at(uint32 side, uint32 depth) { return tile.at(side + zero, depth); }
};
