// Sorting networks and what is read off a sorted row. A member's keys have consecutive ranks.

//: Add
struct Add {
  template <typename T>
  __device__ T operator()(T a, T b) const { return a + b; }
};

//: Most
struct Most {
  template <typename T>
  __device__ T operator()(T a, T b) const { return max(a, b); }
};

//: add_in_warp
__device__ inline void add_in_warp(uint32* total, uint32 own) {
  own = combine_in_warp(own, Add{}, 32);
  if (threadIdx.x % 32 == 0) atomicAdd(total, own);
}

//: SharedKeys
// The gaps keep members that are a power of two apart in different memory banks.
template <typename Key, int N>
struct SharedKeys {
  Key keys[N + N / 32];
  __device__ Key& operator[](uint32 i) { return keys[i + i / 32]; }
};

//: order_pair
template <typename Key>
__device__ inline void order_pair(Key& a, Key& b) {
  const Key low = b < a ? b : a;
  b = b < a ? a : b;
  a = low;
}
// A 64-bit maximum would make a comparison of its own.
__device__ inline void order_pair(uint64& a, uint64& b) {
  const uint64 low = b < a ? b : a;
  b ^= a ^ low;
  a = low;
}

//: sort_thread
// Batcher's odd-even merge sort, for up to 32 keys.
template <typename Key, int EACH>
__device__ inline void sort_thread(Key (&keys)[EACH]) {
  #pragma unroll
  for (int round = 0; round < 25; ++round) {
    const int size = 1 << round / 5, apart = size >> round % 5;
    #pragma unroll
    for (int i = 0; i < EACH; ++i) {
      if (apart == 0 || size >= EACH || i + apart >= EACH || i / (2 * size) != (i + apart) / (2 * size)) continue;
      if (((i & apart) == 0) == (apart == size)) order_pair(keys[i], keys[min(i + apart, EACH - 1)]);
    }
  }
}

//: merge_thread
// Sorts up to 32 keys, given that they rise and then fall.
template <typename Key, int EACH>
__device__ inline void merge_thread(Key (&keys)[EACH]) {
  #pragma unroll
  for (int apart = 16; apart > 0; apart /= 2) {
    #pragma unroll
    for (int e = 0; e < EACH; ++e) {
      if (!(e & apart) && e + apart < EACH) order_pair(keys[e], keys[min(e + apart, EACH - 1)]);
    }
  }
}

//: keep_least
// Of two sorted lists, leaves the least KEPT keys in the first, in order.
template <typename Key, int KEPT>
__device__ inline void keep_least(Key (&best)[KEPT], const Key (&other)[KEPT]) {
  #pragma unroll
  for (int e = 0; e < KEPT; ++e) best[e] = other[KEPT - 1 - e] < best[e] ? other[KEPT - 1 - e] : best[e];
  merge_thread(best);
}

//: take_in_keys
// Adds a batch of keys in any order to a sorted list of the least so far.
template <typename Key, int KEPT, int EACH>
__device__ inline void take_in_keys(Key (&best)[KEPT], const Key (&keys)[EACH]) {
  #pragma unroll
  for (int first = 0; first < EACH; first += KEPT) {
    Key group[KEPT];
    #pragma unroll
    for (int e = 0; e < KEPT; ++e) group[e] = keys[first + e];
    sort_thread(group);
    keep_least(best, group);
  }
}

//: keep_least_in_team
// Gives every member the least of all the members' lists.
template <int MEMBERS, typename Key, int KEPT>
__device__ inline void keep_least_in_team(Key (&best)[KEPT]) {
  #pragma unroll 1
  for (int apart = 1; apart < MEMBERS; apart *= 2) {
    Key other[KEPT];
    #pragma unroll
    for (int e = 0; e < KEPT; ++e) other[e] = shuffle(best[e], threadIdx.x % 32 ^ apart);
    keep_least(best, other);
  }
}

//: key_for_member
// keys[first + member], by selections, since an index that varies would move the keys to memory.
template <int MEMBERS, typename Key, int KEPT>
__device__ inline Key key_for_member(const Key (&keys)[KEPT], int first, int member) {
  Key key = keys[first];
  #pragma unroll
  for (int m = 1; m < MEMBERS && m < KEPT; ++m) key = member == m ? keys[first + m] : key;
  return key;
}

//: exchange_keys
// Members whose numbers differ by the bits of `mask` compare keys, and the later keeps the greater.
template <int MEMBERS, bool MIRRORED, typename Key, int EACH, typename Shared>
__device__ inline void exchange_keys(Key (&keys)[EACH], Shared& shared, int mask) {
  const uint32 partner = threadIdx.x ^ mask;
  Key other[EACH];
  if (MEMBERS <= 32 || mask < 32) {
    #pragma unroll
    for (int e = 0; e < EACH; ++e) other[e] = shuffle(keys[MIRRORED ? EACH - 1 - e : e], partner % 32);
  } else {
    __syncthreads();
    #pragma unroll
    for (int e = 0; e < EACH; ++e) shared[e * MEMBERS + threadIdx.x] = keys[e];
    __syncthreads();
    #pragma unroll
    for (int e = 0; e < EACH; ++e) other[e] = shared[(MIRRORED ? EACH - 1 - e : e) * MEMBERS + partner];
  }
  #pragma unroll
  for (int e = 0; e < EACH; ++e) {
    if ((other[e] < keys[e]) == (threadIdx.x < partner)) keys[e] = other[e];
  }
}

//: merge_team
// Sorts the keys of each `size` members, given that they rise and then fall.
template <int MEMBERS, typename Key, int EACH, typename Shared>
__device__ inline void merge_team(Key (&keys)[EACH], Shared& shared, int size) {
  #pragma unroll 1
  for (int apart = size / 2; apart > 0; apart /= 2) exchange_keys<MEMBERS, false>(keys, shared, apart);
  merge_thread(keys);
}

//: sort_team
// A bitonic sort across neighbouring threads. Only a team larger than a warp uses `shared`.
template <int MEMBERS, typename Key, int EACH, typename Shared>
__device__ inline void sort_team(Key (&keys)[EACH], Shared& shared) {
  sort_thread(keys);
  #pragma unroll 1
  for (int size = 1; size < MEMBERS; size *= 2) {
    exchange_keys<MEMBERS, true>(keys, shared, 2 * size - 1);
    merge_team<MEMBERS>(keys, shared, size);
  }
}

//: share_keys
template <typename Key, int EACH, typename Shared>
__device__ inline void share_keys(const Key (&keys)[EACH], Shared& shared) {
  __syncthreads();
  #pragma unroll
  for (int e = 0; e < EACH; ++e) shared[threadIdx.x * EACH + e] = keys[e];
  __syncthreads();
}

//: store_tile
// A block's sorted keys to memory, as far as there is room, with neighbours writing side by side.
template <typename Key, int EACH, int TILE, typename Stored>
__device__ inline void store_tile(const Key (&keys)[EACH], SharedKeys<Key, TILE>& shared, Stored* memory, uint32 room) {
  share_keys(keys, shared);
  #pragma unroll
  for (int e = 0; e < EACH; ++e) {
    const uint32 rank = e * (TILE / EACH) + threadIdx.x;
    if (rank < room) memory[rank] = shared[rank];
  }
}

//: load_to_merge
// The keys that belong in one tile, once runs of `width` tiles are merged in pairs: those of the
// first run rising, and those of the second falling.
template <typename Key, int EACH, int TILE, typename Stored>
__device__ inline void load_to_merge(Key (&keys)[EACH], SharedKeys<Key, TILE>& shared, uint32 (&from_a)[2],
                                     const Stored* row, uint32 tile, uint32 width, uint32 length, Key last) {
  const uint32 start = tile / (2 * width) * (2 * width) * TILE;
  const uint32 size_a = min(width * TILE, length - start), size_b = min(width * TILE, length - start - size_a);
  const Stored *const a = row + start, *const b = a + size_a;
  const uint32 begin = tile * TILE - start, end = min(begin + TILE, size_a + size_b);
  if (threadIdx.x < 2) {
    // How many of the merge's first `taken` keys come from the first run.
    const uint32 taken = threadIdx.x == 0 ? begin : end;
    uint32 low = taken - min(taken, size_b), high = min(taken, size_a);
    while (low < high) {
      const uint32 middle = (low + high) / 2;
      if (b[taken - 1 - middle] < a[middle]) high = middle; else low = middle + 1;
    }
    from_a[threadIdx.x] = low;
  }
  __syncthreads();
  const uint32 count_a = from_a[1] - from_a[0], count_b = end - begin - count_a;
  #pragma unroll
  for (int e = 0; e < EACH; ++e) {
    const uint32 i = e * (TILE / EACH) + threadIdx.x, back = TILE - 1 - i;
    keys[e] = last;
    if (i < count_a || back < count_b) keys[e] = *(i < count_a ? a + from_a[0] + i : b + (begin - from_a[0]) + back);
  }
  #pragma unroll
  for (int e = 0; e < EACH; ++e) shared[e * (TILE / EACH) + threadIdx.x] = keys[e];
  __syncthreads();
  #pragma unroll
  for (int e = 0; e < EACH; ++e) keys[e] = shared[threadIdx.x * EACH + e];
}

//: keep_best
// A warp's best 32 keys, in order across its lanes, after the candidates of the `chosen` lanes.
template <typename Key>
__device__ __noinline__ Key keep_best(Key best, Key candidate, uint32 chosen) {
  const int lane = threadIdx.x % 32;
  if (__popc(chosen) <= 4) {
    for (; chosen; chosen &= chosen - 1) {
      const Key key = shuffle(candidate, __ffs(chosen) - 1), above = shuffle(best, (lane - 1) & 31);
      if (key < best) best = lane > 0 && key < above ? above : key;
    }
    return best;
  }
  Key keys[1] = {candidate};
  Key* none = nullptr;
  sort_team<32>(keys, none);
  const Key mirrored = shuffle(keys[0], 31 - lane);
  keys[0] = mirrored < best ? mirrored : best;
  merge_team<32>(keys, none, 32);
  return keys[0];
}

//: run_score end_of_run
// A number that is greatest for the longest run, and of those for the one that ends first.
template <typename Score>
__device__ inline Score run_score(uint32 length, uint32 end) {
  constexpr Score HALF = 4 * sizeof(Score), LOW = (Score(1) << HALF) - 1;
  return Score(length) << HALF | (LOW - end);
}
template <typename Score>
__device__ inline uint32 end_of_run(Score score) {
  return score == 0 ? 0 : ~score & ((Score(1) << 4 * sizeof(Score)) - 1);
}

//: longest_run
// The best score among this thread's keys, which start at rank `first` of `count`.
template <typename Score, typename Key, int EACH, typename Sorted>
__device__ inline Score longest_run(const Key (&keys)[EACH], uint32 first, uint32 count, Sorted sorted) {
  if (first >= count) return 0;
  // The first run may have begun in an earlier thread. Most runs are short, so look near first.
  uint32 start = first, step = 1;
  for (; step <= start && sorted(start - step) == keys[0]; step *= 2) start -= step;
  for (step /= 2; step > 0; step /= 2) {
    if (step <= start && sorted(start - step) == keys[0]) start -= step;
  }
  uint32 length = first - start;
  Score best = 0;
  #pragma unroll
  for (int e = 0; e < EACH; ++e) {
    length = keys[e] == keys[max(e - 1, 0)] ? length + 1 : 1;
    if (e < count - first) best = max(best, run_score<Score>(length, first + e));
  }
  return best;
}

//: KeySpan Widest
template <typename Key>
struct KeySpan {
  Key low, high;
  static __device__ KeySpan none() { return {~Key(0), 0}; }
};
struct Widest {
  template <typename Span>
  __device__ Span operator()(Span a, Span b) const { return {min(a.low, b.low), max(a.high, b.high)}; }
};

//: Tally
// What the blocks of a long row find out together. Each field starts at 0, and only grows.
struct Tally {
  uint64 score, highest, inverted_lowest;
  uint32 selected, first;
  __device__ uint64 lowest() const { return ~inverted_lowest; }
  __device__ bool spans_under(uint32 values) const { return highest - lowest() < values; }
  __device__ void include(uint64 low, uint64 high) {
    atomicMax(&inverted_lowest, ~low);
    atomicMax(&highest, high);
  }
};

//: search_in_warp
// How many of a row's elements are below something, given that those come first. Each lane tries one place.
template <typename Below>
__device__ inline uint32 search_in_warp(uint32 length, Below is_below) {
  uint32 count = 0;
  for (int shift = 30; shift >= 0; shift -= 5) {
    const uint64 end = count + (uint64(threadIdx.x % 32 + 1) << shift);
    count += __popc(__ballot_sync(0xffffffff, end <= length && is_below(end - 1))) << shift;
  }
  return count;
}
