// Rows of any alignment, moved in aligned 16-byte pieces.

//: points_past
// How many elements `memory` lies past a multiple of BYTES.
template <int BYTES, typename T>
__device__ inline int points_past(const T* memory) {
  return uint32(reinterpret_cast<uint64>(memory)) % BYTES / sizeof(T);
}

//: Chunks StagedRows staged_rows
template <typename T, int N>
struct alignas(16) Chunks {
  T elements[N];
};

// A tile in shared memory whose rows each lie as far past a 16-byte boundary as they do in memory.
// The padding after each group of rows spreads a column over the memory banks.
template <typename T, int GROUP, int PADDING>
struct StagedRows {
  T* corner;
  int pitch;
  __device__ T& operator()(int row, int column) const {
    return corner[row * pitch + int(uint32(row) / GROUP) * PADDING + column];
  }
};
template <int GROUP, int PADDING, typename T, int N>
__device__ inline auto staged_rows(Chunks<T, N>& shared, const T* corner, int pitch) {
  return StagedRows<T, GROUP, PADDING>{shared.elements + points_past<16>(corner), pitch};
}

//: copy_chunk
// Starts to copy the 16 bytes at `row[start]`. Only what lies from `begin` up to `end` may be read.
template <typename Index, typename T>
__device__ inline void copy_chunk(T* shared, const T* row, Index start, Index begin, Index end) {
  constexpr int N = 16 / sizeof(T);
  if (start >= begin && start + N <= end) return copy_async<16>(shared, row + start, true);
  #pragma unroll
  for (int i = 0; i < N; ++i) {
    if (start + i >= begin && start + i < end) shared[i] = row[start + i];
  }
}

//: store_within
// Stores the aligned pack at `run[start]`, or as much of it as lies in the run.
template <typename T, typename Index, typename Value, int N>
__device__ inline void store_within(T* run, Index start, Index length, const Value (&values)[N]) {
  if (start >= 0 && start + N <= length) return store<16>(run + start, values);
  Pack<T, N> pack;
  #pragma unroll
  for (int i = 0; i < pack.WORDS; ++i) pack.words[i] = word_of<T>(values, i);
  #pragma unroll
  for (int i = 0; i < N; ++i) {
    if (start + i >= 0 && start + i < length) run[start + i] = pack[i];
  }
}
