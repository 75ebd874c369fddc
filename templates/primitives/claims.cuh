// Which of several writes to one place is the last. The answer never depends on the order of threads.

//: NOWHERE
// The place of an entry that writes nothing.
constexpr uint64 NOWHERE = ~0ULL;

//: scrambled
// Places often come in even steps, which would crowd into a few cells.
__device__ inline uint64 scrambled(uint64 place) {
  place *= 0x9e3779b97f4a7c15ULL;
  place = (place ^ place >> 32) * 0x9e3779b97f4a7c15ULL;
  return place ^ place >> 32;
}

//: BlockClaims
// A hash table of the places of a block's own entries, with the last entry that goes to each.
template <int THREADS, int CELLS>
struct BlockClaims {
  uint64 places[CELLS];
  uint32 latest[CELLS];
  // For each of the block's entries, its cell, or -1.
  int cells[THREADS];

  // The block's entries are first to last, and those from there to end may beat them.
  template <typename Count, typename PlaceOf>
  __device__ void settle(Count first, Count last, Count end, PlaceOf place_of) {
    constexpr int BATCH = 8;
    const uint64 own = first + threadIdx.x <= last ? place_of(first + threadIdx.x) : NOWHERE;
    for (int cell = threadIdx.x; cell < CELLS; cell += THREADS) places[cell] = NOWHERE, latest[cell] = 0;
    __syncthreads();
    cells[threadIdx.x] = own == NOWHERE ? -1 : enter(own);
    __syncthreads();
    for (Count next = last + 1 + threadIdx.x; next < end; next += BATCH * THREADS) {
      uint64 later[BATCH];
      #pragma unroll
      for (int i = 0; i < BATCH; ++i) later[i] = place_of(min(next + i * THREADS, end - 1));
      #pragma unroll
      for (int i = 0; i < BATCH; ++i) beat(later[i]);
    }
    __syncthreads();
  }

  __device__ bool stands(uint32 own) const { return cells[own] >= 0 && latest[cells[own]] == own; }

  __device__ int enter(uint64 place) {
    for (int cell = scrambled(place) % CELLS;; cell = (cell + 1) % CELLS) {
      const uint64 seen = atomicCAS(&places[cell], NOWHERE, place);
      if (seen != NOWHERE && seen != place) continue;
      atomicMax(&latest[cell], uint32(threadIdx.x));
      return cell;
    }
  }

  __device__ void beat(uint64 place) {
    for (int cell = scrambled(place) % CELLS; places[cell] != NOWHERE; cell = (cell + 1) % CELLS) {
      if (places[cell] == place && latest[cell] != THREADS) atomicMax(&latest[cell], uint32(THREADS));
    }
  }
};

//: is_first_in_warp
// Whether no lower lane has the same place.
__device__ inline bool is_first_in_warp(uint64 place) {
  return (__match_any_sync(~0u, place) & ((1u << threadIdx.x % 32) - 1)) == 0;
}

//: claim_cell
// Leaves the higher of two claims in a cell, and returns the lower. An empty cell has 0.
template <typename Cell>
__device__ inline Cell claim_cell(Cell* cell, Cell own) {
  if (*static_cast<volatile Cell*>(cell) > own) return own;
  const Cell other = atomicMax(cell, own);
  return other < own ? other : own;
}

//: claim_hashed
// The same in a hash table, for claims from 1 to `most`. A cell holds place * most + claim.
__device__ inline uint64 claim_hashed(uint64* table, uint64 mask, uint64 place, uint64 own, uint64 most) {
  const uint64 base = place * most;
  for (uint64 cell = scrambled(place) & mask;; cell = (cell + 1) & mask) {
    uint64 seen = *static_cast<volatile uint64*>(&table[cell]);
    if (seen == 0) seen = atomicCAS(&table[cell], uint64(0), base + own);
    if (seen == 0) return 0;
    if (seen > base && seen - base <= most) return claim_cell(&table[cell], base + own) - base;
  }
}
