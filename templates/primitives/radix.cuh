// A stable radix sort of long rows, least significant digit first.
// Each thread keeps the counts of OWN neighbouring digits, and a block those of all.

//: ordered_bits
// A key without its index.
template <bool INDEXED, typename Key>
__device__ inline auto ordered_bits(Key key) {
  if constexpr (!INDEXED) return key;
  else if constexpr (sizeof(Key) == 8) return uint32(key >> 32);
  else return key.high;
}

//: DigitCounts
template <typename Count, int OWN>
struct alignas(sizeof(Count) * OWN < 16 ? sizeof(Count) * OWN : 16) DigitCounts {
  Count of[OWN];
  template <typename Other>
  __device__ void add(DigitCounts<Other, OWN> other) {
    #pragma unroll
    for (int d = 0; d < OWN; ++d) of[d] += other.of[d];
  }
};

//: DigitTable
// A count for each digit, in shared memory.
template <typename Count, int THREADS, int OWN>
struct DigitTable {
  DigitCounts<Count, OWN> threads[THREADS];
  __device__ DigitCounts<Count, OWN>& own() { return threads[threadIdx.x]; }
  __device__ Count& operator[](uint32 digit) { return reinterpret_cast<Count*>(threads)[digit]; }
};

//: counts_to_starts
// Replaces each digit's count with the sum of the lower digits' counts, and gives the sum of all.
template <int OWN, int WARPS>
__device__ inline uint32 counts_to_starts(DigitCounts<uint32, OWN>& counts, uint32 (&warp_totals)[WARPS]) {
  uint32 own = 0, total = 0;
  #pragma unroll
  for (int d = 0; d < OWN; ++d) own += counts.of[d];
  uint32 start = advance_in_warp(total, own, Add{});
  start += warps_before(total, 0u, Add{}, warp_totals);
  #pragma unroll
  for (int d = 0; d < OWN; ++d) {
    const uint32 count = counts.of[d];
    counts.of[d] = start;
    start += count;
  }
  return total;
}

//: lanes_alike
#ifdef __CUDACC__
// The lanes whose `value & bit` is the same as this one's. From C++ it would take twice the instructions.
__device__ inline uint32 lanes_alike(uint32 value, uint32 bit) {
  uint32 lanes;
  asm volatile("{ .reg .pred set; and.b32 %0, %1, %2; setp.ne.u32 set, %0, 0;"
               "vote.sync.ballot.b32 %0, set, 0xffffffff; @!set not.b32 %0, %0; }"
               : "=r"(lanes) : "r"(value), "r"(bit));
  return lanes;
}
#endif

//: RadixTile
// A block's tile in the order of one digit. Each warp brings a stretch of the row, 32 keys at a time.
template <typename Key, int THREADS, int EACH, int BITS, int OWN>
struct RadixTile {
  static constexpr int WARPS = THREADS / 32;
  Key keys[THREADS * EACH];
  // How far the keys of each digit move, from their slots here to their ranks in the row.
  DigitTable<uint32, THREADS, OWN> moves;
  DigitTable<uint16, THREADS, OWN> of_warp[WARPS];
  uint32 warp_totals[WARPS];

  // Takes the keys that have a bit in `chosen`, and gives their number. `ranks` has those of each digit's first.
  template <typename Digit>
  __device__ uint32 take(const Key (&own)[EACH], uint32 chosen, Digit digit_of, DigitCounts<uint32, OWN> ranks) {
    const uint32 lane = threadIdx.x % 32;
    auto& counts = of_warp[threadIdx.x / 32];
    #pragma unroll
    for (int w = 0; w < WARPS; ++w) counts.threads[w * 32 + lane] = {};

    // How many of the warp's earlier keys have the same digit, two to a register.
    uint32 places[EACH / 2] = {};
    #pragma unroll
    for (int u = 0; u < EACH; ++u) {
      const uint32 digit = digit_of(own[u]);
      uint32 peers = __ballot_sync(0xffffffff, chosen >> u & 1);
      #pragma unroll
      for (int bit = 0; bit < BITS; ++bit) peers &= lanes_alike(digit, 1u << bit);
      __syncwarp();
      const uint32 place = counts[digit] + __popc(peers & ((1u << lane) - 1));
      __syncwarp();
      if (peers >> lane == 1) counts[digit] = place + 1;
      places[u / 2] += place << u % 2 * 16;
    }
    __syncthreads();

    // The first slot of each digit, and of each warp's share of it.
    DigitCounts<uint32, OWN> starts = {}, moved;
    #pragma unroll
    for (int w = 0; w < WARPS; ++w) starts.add(of_warp[w].own());
    const uint32 taken = counts_to_starts(starts, warp_totals);
    DigitCounts<uint16, OWN> slots = {};
    slots.add(starts);
    #pragma unroll
    for (int w = 0; w < WARPS; ++w) {
      const DigitCounts<uint16, OWN> share = of_warp[w].own();
      of_warp[w].own() = slots;
      slots.add(share);
    }
    #pragma unroll
    for (int d = 0; d < OWN; ++d) moved.of[d] = ranks.of[d] - starts.of[d];
    moves.own() = moved;
    __syncthreads();

    #pragma unroll
    for (int u = 0; u < EACH; ++u) {
      if (chosen >> u & 1) keys[counts[digit_of(own[u])] + uint16(places[u / 2] >> u % 2 * 16)] = own[u];
    }
    __syncthreads();
    return taken;
  }
};
