// Running combinations across threads and blocks. The earlier state is always on the left.

//: scan_in_warp
// The combination of every lane up to this one.
template <typename State, typename Combine>
__device__ inline State scan_in_warp(State state, Combine combine) {
  const int lane = threadIdx.x % 32;
  #pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const State earlier = shuffle(state, (lane - distance) & 31);
    if (lane >= distance) state = combine(earlier, state);
  }
  return state;
}

//: advance_in_warp
// What comes before this lane's state, starting from `carry`, which then moves past all 32.
template <typename State, typename Combine>
__device__ inline State advance_in_warp(State& carry, State own, Combine combine) {
  const int lane = threadIdx.x % 32;
  const State through = combine(carry, scan_in_warp(own, combine));
  const State earlier = shuffle(through, (lane - 1) & 31);
  const State before = lane > 0 ? earlier : carry;
  carry = shuffle(through, 31);
  return before;
}

//: warps_before
// The totals of the block's earlier warps. `total` goes from the warp's to the block's.
template <typename State, typename Combine, int WARPS>
__device__ inline State warps_before(State& total, State nothing, Combine combine, State (&warp_states)[WARPS]) {
  const int warp = threadIdx.x / 32;
  if (threadIdx.x % 32 == 0) warp_states[warp] = total;
  __syncthreads();
  State before = total = nothing;
  #pragma unroll
  for (int other = 0; other < WARPS; ++other) {
    if (other == warp) before = total;
    total = combine(total, warp_states[other]);
  }
  return before;
}

//: publish_state await_state
// A state in memory, for blocks that are running. Each word has its own flag, so no fence is needed.
template <typename State>
__device__ inline void publish_state(volatile uint64* cells, State state) {
  uint32 words[sizeof(State) / 4];
  memcpy(words, &state, sizeof state);
  #pragma unroll
  for (int i = 0; i < sizeof(State) / 4; ++i) cells[i] = 1ULL << 32 | words[i];
}
template <typename State>
__device__ inline State await_state(const volatile uint64* cells) {
  uint32 words[sizeof(State) / 4];
  #pragma unroll
  for (int i = 0; i < sizeof(State) / 4; ++i) {
    uint64 cell;
    while ((cell = cells[i]) == 0) __nanosleep(20);
    words[i] = cell;
  }
  State state;
  memcpy(&state, words, sizeof state);
  return state;
}

//: tiles_before
// For one warp: the totals of the row's earlier tiles. They form a tree with 32 branches at each
// level, whose last branch publishes the sum. So the order of additions is the same on every run,
// and no chain of waiting is longer than the tree is high.
template <typename State, typename Combine>
__device__ inline State tiles_before(State total, State nothing, Combine combine, uint64* cells,
                                     uint32 place, uint32 count) {
  constexpr int WORDS = sizeof(State) / 4;
  const uint32 lane = threadIdx.x;
  State before = nothing;
  for (bool closes = true; count > 1; cells += count * WORDS, count = (count + 31) / 32, place /= 32) {
    if (closes && lane == 0) publish_state(cells + place * WORDS, total);
    const uint32 elders = place % 32;
    State earlier = lane < elders ? await_state<State>(cells + (place - elders + lane) * WORDS) : nothing;
    earlier = shuffle(scan_in_warp(earlier, combine), 31);
    before = combine(earlier, before);
    total = combine(earlier, total);
    closes &= elders == 31;
  }
  return before;
}

//: clear_if_last
// For one warp: the last tile to have finished with a row's cells leaves them as zeros.
__device__ inline void clear_if_last(uint64* cells, uint32 count, uint32* counter, uint32 tiles) {
  uint32 arrivals = 0;
  if (threadIdx.x == 0) {
    __threadfence();
    arrivals = atomicInc(counter, tiles - 1) + 1;
  }
  if (shuffle(arrivals, 0) < tiles) return;
  __threadfence();
  for (uint32 i = threadIdx.x; i < count; i += 32) cells[i] = 0;
}
