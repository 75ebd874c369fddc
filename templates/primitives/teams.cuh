// Combining states across threads, always in an order that timing cannot change.

//: shuffle
// Another lane's state.
template <typename State>
__device__ inline State shuffle(State state, int lane) {
  uint32 words[sizeof(State) / 4];
  memcpy(words, &state, sizeof state);
  #pragma unroll
  for (uint32& word : words) word = __shfl_sync(0xffffffff, word, lane);
  memcpy(&state, words, sizeof state);
  return state;
}

//: combine_in_warp
// Combines teams of neighbouring lanes, and the first member gets the result. A team takes a power
// of two of the lanes, and any past its members hold an empty state.
template <typename State, typename Combine>
__device__ inline State combine_in_warp(State state, Combine combine, int members) {
  #pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    if (distance < members) state = combine(state, shuffle(state, threadIdx.x % 32 ^ distance));
  }
  return state;
}

//: share_in_warp
// The first member's state. The others have combined in other orders, and may have rounded otherwise.
template <typename State>
__device__ inline State share_in_warp(State state, int members) {
  return shuffle(state, threadIdx.x % 32 & -members);
}

//: combine_in_block
// Combines all of a block's states. The first thread gets the result, or EVERYONE does.
template <bool EVERYONE, typename State, typename Combine, int WARPS>
__device__ inline State combine_in_block(State state, State nothing, Combine combine,
                                         State (&warp_states)[WARPS], int warps) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  state = combine_in_warp(state, combine, 32);
  if (lane == 0) warp_states[warp] = state;
  __syncthreads();
  if (!EVERYONE && warp > 0) return nothing;
  state = combine_in_warp(lane < warps ? warp_states[lane] : nothing, combine, warps);
  return EVERYONE ? share_in_warp(state, 32) : state;
}

//: combine_interleaved
// Combines teams whose members are `teams` threads apart, as a tree. Every member gets the results.
template <typename State, typename Combine, int RESULTS, int THREADS>
__device__ inline void combine_interleaved(State* own, Combine combine,
                                           State (&shared)[RESULTS][THREADS], int members, int teams) {
  const int thread = threadIdx.x;
  #pragma unroll
  for (int r = 0; r < RESULTS; ++r) shared[r][thread] = own[r];
  __syncthreads();
  #pragma unroll 1
  for (int left = members; left > 1; left -= left / 2) {
    // All the threads share out a round's pairs, whichever results those belong to.
    const uint32 pairs = left / 2 * teams, apart = (left - left / 2) * teams;
    for (uint32 pair = thread; pair < pairs * RESULTS; pair += THREADS) {
      State* const first = &shared[pair / pairs][pair % pairs];
      *first = combine(*first, first[apart]);
    }
    __syncthreads();
  }
  #pragma unroll
  for (int r = 0; r < RESULTS; ++r) own[r] = shared[r][thread % teams];
}

//: arrives_last
// Whether every other block has been here. The last to arrive sees all that they wrote before.
__device__ inline bool arrives_last(uint32* counter, uint32 blocks, bool& is_last) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    is_last = atomicInc(counter, blocks - 1) == blocks - 1;  // Wraps to 0 for the next launch.
    __threadfence();
  }
  __syncthreads();
  return is_last;
}

//: cluster_sync cluster_leave in_cluster_block
#ifdef __CUDACC__
// Waits for every thread of the cluster, and makes their writes visible.
__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}
// Only waits.
__device__ inline void cluster_leave() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
// The same place in the shared memory of another block of the cluster.
__device__ inline const void* in_cluster_block(const void* shared, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}
#endif

//: combine_in_cluster
template <int BLOCKS, typename State, typename Combine>
__device__ inline State combine_in_cluster(const State* own, Combine combine) {
  State state = *static_cast<const State*>(in_cluster_block(own, 0));
  #pragma unroll
  for (int rank = 1; rank < BLOCKS; ++rank) {
    state = combine(state, *static_cast<const State*>(in_cluster_block(own, rank)));
  }
  return state;
}

//: combine_in_groups
// Combines teams whose members are `teams` threads apart, in each of BLOCKS blocks. Eight lanes take
// each result: first the block's states for it, and then a block each. Every member gets the results.
template <int BLOCKS, int RESULTS, int THREADS, typename State, typename Combine>
__device__ inline void combine_in_groups(State* own, State nothing, Combine combine, State* shared,
                                         int members, int teams) {
  const uint32 pitch = members | 1;  // Odd, so that neighbouring results start in different banks.
  const uint32 member = threadIdx.x / teams, lane = threadIdx.x % 8, results = teams * RESULTS;
  State* const places = shared + threadIdx.x % teams * RESULTS * pitch;
  #pragma unroll
  for (int r = 0; r < RESULTS; ++r) {
    if (member < members) places[r * pitch + member] = own[r];
  }
  __syncthreads();
  for (uint32 first = 0; first < results; first += THREADS / 8) {
    const uint32 result = first + threadIdx.x / 8, end = result < results ? members : 0;
    State state = lane < end ? shared[result * pitch + lane] : nothing;
    for (uint32 i = lane + 8; i < end; i += 8) state = combine(state, shared[result * pitch + i]);
    state = combine_in_warp(state, combine, 8);
    if (lane == 0 && result < results) shared[result * pitch] = state;
  }
  if constexpr (BLOCKS > 1) {
    cluster_sync();
    for (uint32 first = 0; first < results; first += THREADS / 8) {
      const uint32 result = first + threadIdx.x / 8;
      State state = nothing;
      if (lane < BLOCKS && result < results) {
        state = *static_cast<const State*>(in_cluster_block(&shared[result * pitch], lane));
      }
      state = combine_in_warp(state, combine, BLOCKS);
      if (lane == 0 && result < results) shared[result * pitch + 1] = state;
    }
  }
  __syncthreads();
  #pragma unroll
  for (int r = 0; r < RESULTS; ++r) own[r] = places[r * pitch + (BLOCKS > 1)];
}

//: SumCell
// A sum in memory. Floats add up as doubles, since the float atomic flushes subnormals to zero.
struct SumCell {
  uint64* bits;
  template <typename T>
  __device__ void merge(T value) {
    if constexpr (T(0.5) != T(0)) {
      atomicAdd(reinterpret_cast<double*>(bits), double(value));
    } else {
      atomicAdd(bits, uint64(value));
    }
  }
  template <typename T>
  __device__ void take(T& value) {
    const uint64 sum = atomicExch(bits, 0ULL);
    value = T(0.5) != T(0) ? T(bit_cast<double>(sum)) : T(sum);
  }
};

//: MinCell MaxCell ExtremeCell
// A maximum in memory, or with FLIP a minimum, as an unsigned key in which NaN always wins.
template <uint64 FLIP>
struct ExtremeCell {
  static constexpr uint64 SIGN = 1ULL << 63;
  uint64* bits;
  template <typename T>
  __device__ void merge(T value) {
    if constexpr (T(0.5) != T(0)) {
      const uint64 raw = bit_cast<uint64>(double(value));
      atomicMax(bits, value != value ? ~0ULL : (raw & SIGN ? ~raw : raw | SIGN) ^ FLIP);
    } else {
      atomicMax(bits, (T(-1) < T(0) ? uint64(value) ^ SIGN : uint64(value)) ^ FLIP);
    }
  }
  template <typename T>
  __device__ void take(T& value) {
    const uint64 key = atomicExch(bits, 0ULL) ^ FLIP;
    if constexpr (T(0.5) != T(0)) {
      value = T(bit_cast<double>(key & SIGN ? key ^ SIGN : ~key));
    } else {
      value = T(T(-1) < T(0) ? key ^ SIGN : key);
    }
  }
};
using MaxCell = ExtremeCell<0>;
using MinCell = ExtremeCell<~0ULL>;
