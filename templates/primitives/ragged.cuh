// Rows whose lengths only the data tells.

//: RowSteps
template <typename Count>
struct RowSteps {
  Count start, end, is_short;
};

//: Hull
// The shortest run of indices that holds some others.
template <typename Count>
struct Hull {
  Count start, stop;
  __device__ static Hull empty() { return {~Count(0), 0}; }
  __device__ static Hull join(Hull a, Hull b) { return {min(a.start, b.start), max(a.stop, b.stop)}; }
  __device__ void include(Count first, Count end) {
    if (first < end) *this = join(*this, {first, end});
  }
  __device__ Hull within(Count first, Count end) const {
    const Count last = min(stop, end);
    return {min(max(start, first), last), last};
  }
  // That of all the threads of a block.
  template <int WARPS>
  __device__ Hull in_block(Hull (&shared)[WARPS]) const {
    return combine_in_block<true>(*this, empty(), [](Hull a, Hull b) { return join(a, b); }, shared, WARPS);
  }
};

//: combine_members
// Combines teams whose members are LANES apart in a warp. The first member gets the result.
template <int LANES, int TEAM, typename State, typename Combine>
__device__ inline State combine_members(State state, Combine combine) {
  #pragma unroll
  for (int distance = LANES * TEAM / 2; distance >= LANES; distance /= 2) {
    state = combine(state, shuffle(state, threadIdx.x % 32 ^ distance));
  }
  return state;
}

//: queue_row
// The ticket counts the rows in its low bits and their units above, so entries are in the order of their units.
__device__ inline void queue_row(uint64* queue, uint64* ticket, int row_bits, uint64 row, uint64 units) {
  const uint64 before = atomicAdd(ticket, units << row_bits | 1);
  const uint64 place = before & (1ULL << row_bits) - 1;
  queue[place] = before - place + row;
}

//: QueuedRows
// Each row is cut into pieces of `share` units, and a piece belongs to the worker in whose share it starts.
struct QueuedRows {
  const uint64* queue;
  int row_bits;
  uint64 count, units, share;
  __device__ QueuedRows(const uint64* queue, uint64 ticket, int row_bits, uint64 workers)
      : queue(queue), row_bits(row_bits), count(ticket & (1ULL << row_bits) - 1), units(ticket >> row_bits),
        share((units - 1) / workers + 1) {}
  __device__ uint64 row(uint64 place) const { return queue[place] & (1ULL << row_bits) - 1; }
  __device__ uint64 first_unit(uint64 place) const { return queue[place] >> row_bits; }
  __device__ uint64 first_worker(uint64 place) const { return first_unit(place) / share; }
  __device__ bool starts_by(uint64 place, uint64 worker) const {
    return place < count && first_unit(place) < (worker + 1) * share;
  }
  // The row in which a worker's share starts. The warp searches together, 32 ways at a step.
  __device__ uint64 first_for(uint64 worker) const {
    if (worker * share >= units) return count;
    uint64 place = 0;
    for (uint64 apart = count; apart > 1;) {
      apart = (apart + 31) / 32;
      const uint64 tried = place + threadIdx.x % 32 * apart;
      place += (__popc(__ballot_sync(0xffffffff, tried < count && first_unit(tried) <= worker * share)) - 1) * apart;
    }
    return place;
  }
};

//: warp_arrives_last
// Whether every other warp has been here. The last to arrive sees all that they wrote before.
__device__ inline bool warp_arrives_last(uint32* counter, uint32 warps) {
  bool is_last = false;
  __syncwarp();
  if (threadIdx.x % 32 == 0) {
    __threadfence();
    is_last = atomicInc(counter, warps - 1) == warps - 1;  // Wraps to 0 for the next launch.
    __threadfence();
  }
  __syncwarp();
  return __ballot_sync(0xffffffff, is_last);
}

//: Pieces
// The pieces of one row, which warps have reduced. They combine as a tree whose shape timing cannot change:
// of every FAN_IN neighbours, the last to arrive combines them all and goes on.
template <int LANES, int FAN_IN>
struct Pieces {
  uint8* memory;
  uint32* counters;
  uint32 first_slot, apart, count;
  __device__ Pieces(uint8* memory, uint32* counters, uint32 first_worker, uint32 tile, int tiles, uint32 count)
      : memory(memory), counters(counters), first_slot(first_worker * tiles + tile), apart(tiles), count(count) {}
  // A worker may have the first piece of one row, and a later piece of another.
  template <int RESULTS, typename State>
  __device__ State* states_of(uint32 piece) const {
    const uint32 slot = 2 * (first_slot + piece * apart) + (piece == 0);
    return reinterpret_cast<State*>(memory) + slot * RESULTS * LANES + threadIdx.x % LANES;
  }
  // Whether this warp now has the states of the whole row.
  template <int RESULTS, typename State, typename Combine>
  __device__ bool combine(uint32 piece, State* own, State nothing, Combine combine) const {
    const uint32 lane = threadIdx.x % 32;
    for (uint32 gap = 1; gap < count; gap *= FAN_IN) {
      const uint32 first = piece - piece % (gap * FAN_IN);
      const uint32 group = min((count - first - 1) / gap + 1, uint32(FAN_IN));
      if (group == 1) continue;
      #pragma unroll
      for (int r = 0; r < RESULTS; ++r) {
        if (lane < LANES) states_of<RESULTS, State>(piece)[r * LANES] = own[r];
        own[r] = nothing;
      }
      // Only one group has this piece as its second.
      if (!warp_arrives_last(counters + first_slot + (first + gap) * apart, group)) return false;
      #pragma unroll 4
      for (uint32 other = lane / LANES; other < group; other += 32 / LANES) {
        const State* const states = states_of<RESULTS, State>(first + other * gap);
        #pragma unroll
        for (int r = 0; r < RESULTS; ++r) own[r] = combine(own[r], states[r * LANES]);
      }
      #pragma unroll
      for (int r = 0; r < RESULTS; ++r) own[r] = combine_members<LANES, 32 / LANES>(own[r], combine);
      piece = first;
      __syncwarp();
    }
    return true;
  }
};
