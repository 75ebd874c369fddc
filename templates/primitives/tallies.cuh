// Cells that take a scatter's entries in any order, and end with the same bits. A cell of zeros is empty.
// In memory its words are 64 bits wide, and lie `pitch` apart.

//: Term
// What an entry adds to one word of its cell. A value of 0 adds nothing.
struct Term {
  int word;
  int64 value;
};

//: take_word
__device__ inline uint64 take_word(uint64* word) {
  const uint64 value = *word;
  if (value != 0) *word = 0;
  return value;
}

//: add_with_carries
// Shared memory has quick atomics only for 32 bits. What a word cannot take goes on to the next.
// Each word is signed, so a sum that crosses zero borrows from no other.
template <int WORDS>
__device__ inline void add_with_carries(int* cell, int pitch, Term term) {
  uint32* word = reinterpret_cast<uint32*>(cell) + term.word * pitch;
  const auto rest_of = [&](int64 value) {
    const uint64 sum = uint64(value) + int(atomicAdd(word, uint32(value)));
    word += pitch;
    return int((sum >> 32) + (uint32(sum) >> 31));
  };
  int rest = rest_of(term.value);
  if (rest != 0) rest = rest_of(rest);
  #pragma unroll 1
  for (int k = term.word + 2; rest != 0 && k < WORDS; ++k) rest = rest_of(rest);
}

//: IntegerSum
// One word in shared memory is enough for a block's sum of bytes.
template <int SHARED_WORDS>
struct IntegerSum {
  using Word = int;
  static constexpr int WORDS = SHARED_WORDS;
  static __device__ Term term(uint64 x) { return {0, int64(x)}; }
  static __device__ int64 merged(uint64 a, uint64 b) { return a + b; }
  static __device__ void add_in_block(int* cell, int pitch, Term term) {
    if constexpr (WORDS == 1) {
      atomicAdd(cell, int(term.value));
    } else {
      add_with_carries<WORDS>(cell, pitch, term);
    }
  }
  static __device__ void add_in_memory(uint64* cell, uint64, Term term) {
    atomicAdd(cell, uint64(term.value) << 32 * term.word);
  }
  static __device__ uint64 take(uint64* cell, uint64) { return take_word(cell); }
};

//: ExactSum
// Floats in fixed point, wide enough for all of them, so that nothing rounds until the end.
// Word k counts units of 2^(32 k - 166), which puts every float from 2^-15 to 2^17 in the same word.
struct ExactSum {
  using Word = int;
  // The last word notes the infinities, and a NaN counts as one of each.
  static constexpr int WORDS = 11, DIGITS = 10, ABOVE = 1, BELOW = 1 << 16;
  static __device__ Term term(float x) {
    if (!isfinite(x)) return {DIGITS, (x < 0 ? 0 : ABOVE) + (x > 0 ? 0 : BELOW)};
    const uint32 word = (bit_cast<uint32>(fabsf(x)) + (16 << 23)) >> 28;
    // No float is as large as the scale of the first words.
    const float root_of_scale = bit_cast<float>((127 + 83 - 16 * word) << 23);
    return {int(word), int64(x * root_of_scale * root_of_scale)};
  }
  static __device__ int64 merged(int64 a, int64 b) { return a + b; }
  static __device__ void add_in_block(int* cell, int pitch, Term term) {
    if (term.word == DIGITS) {
      atomicOr(cell + DIGITS * pitch, int(term.value));
    } else {
      add_with_carries<DIGITS>(cell, pitch, term);
    }
  }
  static __device__ void add_in_memory(uint64* cell, uint64 pitch, Term term) {
    uint64* const word = cell + term.word * pitch;
    if (term.word == DIGITS) {
      atomicOr(word, uint64(term.value));
      return;
    }
    const int64 before = atomicAdd(word, uint64(term.value)), after = uint64(before) + term.value;
    if (((before ^ after) & (term.value ^ after)) < 0) carry(word + pitch, pitch, term.value < 0 ? -1 : 1);
  }
  // A word has wrapped, which is worth 2^32 in the next.
  static __device__ void carry(uint64* word, uint64 pitch, int64 sign) {
    for (;; word += pitch) {
      const int64 before = atomicAdd(word, uint64(sign) << 32), after = before + (uint64(sign) << 32);
      if (((before ^ after) & (sign ^ after)) >= 0) return;
    }
  }
  static __device__ double unit(int word) { return bit_cast<double>(uint64(1023 - 166 + 32 * word) << 52); }
  static __device__ float not_finite(uint64 notes) {
    return notes % BELOW == 0 ? -INFINITY : notes < BELOW ? INFINITY : NAN;
  }
  // Which words took the carries depends on timing. Once all are carried, the digits do not.
  static __device__ float take(uint64* cell, uint64 pitch) {
    int64 words[WORDS], carried = 0;
    #pragma unroll
    for (int k = 0; k < WORDS; ++k) words[k] = cell[k * pitch];
    #pragma unroll
    for (int k = 0; k < WORDS; ++k) {
      if (words[k] != 0) cell[k * pitch] = 0;
    }
    uint32 digits[DIGITS];
    #pragma unroll
    for (int k = 0; k < DIGITS; ++k) {
      const int64 low = uint32(words[k]) + carried;
      digits[k] = low, carried = (words[k] >> 32) + (low >> 32);
    }
    double sum = carried;
    #pragma unroll
    for (int k = DIGITS - 1; k >= 0; --k) sum = fma(sum, 4294967296.0, double(digits[k]));
    return words[DIGITS] != 0 ? not_finite(words[DIGITS]) : float(sum * unit(0));
  }
};

//: RoundedSum
// Exact within a block, and then one double in memory, whose last bits depend on timing.
struct RoundedSum : ExactSum {
  static __device__ void add_in_memory(uint64* cell, uint64, Term term) {
    const double value = term.word == DIGITS ? not_finite(term.value) : term.value * unit(term.word);
    atomicAdd(reinterpret_cast<double*>(cell), value);
  }
  static __device__ float take(uint64* cell, uint64) { return bit_cast<double>(take_word(cell)); }
};

//: Largest
// A maximum, as an unsigned key in which NaN always wins.
template <typename T>
struct Largest {
  using Order = Ordering<T, false>;
  using Word = typename Order::Bits;
  static constexpr int WORDS = 1;
  static __device__ Term term(T x) { return {0, int64(Order::key(x, false))}; }
  static __device__ int64 merged(Word a, Word b) { return max(a, b); }
  static __device__ void add_in_block(Word* cell, int, Term term) { atomicMax(cell, Word(term.value)); }
  static __device__ void add_in_memory(uint64* cell, uint64, Term term) { atomicMax(cell, uint64(term.value)); }
  static __device__ T take(uint64* cell, uint64, T empty = Order::value(0)) {
    const Word key = take_word(cell);
    return key == 0 ? empty : Order::value(key);
  }
};

//: PrivateCells
// A block's own cells. With 32 copies each lane has its own bank, whatever bins the lanes name.
template <typename Sort, int SLOTS, int COPIES>
struct PrivateCells {
  using Kind = Sort;
  static constexpr uint32 SIZE = SLOTS, BANKS = 32 / COPIES;
  typename Kind::Word words[Kind::WORDS * SLOTS * COPIES];
  // Slots that are a power of two apart would otherwise share a bank.
  static __device__ uint32 place(uint32 slot) { return (slot ^ slot / BANKS % BANKS) * COPIES; }
  __device__ void add(uint32 slot, Term term, uint64*, uint64) {
    Kind::add_in_block(&words[place(slot) + threadIdx.x % COPIES], SLOTS * COPIES, term);
  }
  __device__ uint32 cell_in(uint32 slot) const { return slot; }
  __device__ Term gathered(int word, uint32 slot) const {
    Term all = {word, 0};
    #pragma unroll 8
    for (uint32 copy = 0; copy < COPIES; ++copy) {
      const uint32 turned = (copy + slot / BANKS) % COPIES;
      all.value = Kind::merged(all.value, words[word * SLOTS * COPIES + place(slot) + turned]);
    }
    return all;
  }
};

//: HotCells
// Atomics on one address in memory take turns. So a cell that comes up twice running in its slot takes
// that slot, if it is free, and stays there until the block ends.
template <typename Kind, int SLOTS>
struct HotCells : PrivateCells<Kind, SLOTS, 1> {
  // Each is a cell's number plus one.
  uint32 latest[SLOTS], holders[SLOTS];
  __device__ void add(uint32 cell, Term term, uint64* memory, uint64 pitch) {
    const uint32 tag = cell + 1, slot = __umulhi(tag * 0x9e3779b1u, SLOTS);
    const uint32 claim = atomicExch(&latest[slot], tag) == tag ? tag : 0;
    const uint32 holder = atomicCAS(&holders[slot], 0u, claim);
    if ((holder == 0 ? claim : holder) == tag) {
      PrivateCells<Kind, SLOTS, 1>::add(slot, term, memory, pitch);
    } else if (term.value != 0) {
      Kind::add_in_memory(memory + cell, pitch, term);
    }
  }
  __device__ uint32 cell_in(uint32 slot) const { return holders[slot] - 1; }
};

//: zeroed_shared
template <typename Shared, int THREADS>
__device__ inline Shared& zeroed_shared() {
  Shared& shared = dynamic_shared<Shared>();
  for (uint32 i = threadIdx.x; i < sizeof(Shared) / 16; i += THREADS) reinterpret_cast<uint4*>(&shared)[i] = {};
  __syncthreads();
  return shared;
}

//: Depositor
// A thread's way to the cells in memory, through its block's.
template <typename Table>
struct Depositor {
  using Kind = typename Table::Kind;
  Table& table;
  uint64* const memory;
  const uint64 pitch;
  // The latest entries, if they all went to one word of one cell.
  uint32 run_cell = 0;
  Term run = {};
  __device__ Depositor(Table& table, uint64* memory, uint64 pitch) : table(table), memory(memory), pitch(pitch) {}
  template <typename T>
  __device__ void add(uint32 cell, T x) { table.add(cell, Kind::term(x), memory, pitch); }
  template <typename T>
  __device__ void add_to_run(uint32 cell, T x) {
    const Term term = Kind::term(x);
    if (cell != run_cell || term.word != run.word) end_run();
    run_cell = cell, run = {term.word, Kind::merged(run.value, term.value)};
  }
  __device__ void end_run() {
    if (run.value != 0) table.add(run_cell, run, memory, pitch);
    run.value = 0;
  }
  __device__ void flush(int threads) const {
    for (uint32 i = threadIdx.x; i < Kind::WORDS * Table::SIZE; i += threads) {
      const Term term = table.gathered(i / Table::SIZE, i % Table::SIZE);
      if (term.value != 0) Kind::add_in_memory(memory + table.cell_in(i % Table::SIZE), pitch, term);
    }
  }
};

//: Totals
template <typename Kind>
struct Totals {
  uint64* const memory;
  const uint64 pitch;
  __device__ Totals(uint64* memory, uint64 pitch) : memory(memory), pitch(pitch) {}
  template <typename... Fill>
  __device__ auto take(uint64 cell, Fill... empty) const { return Kind::take(memory + cell, pitch, empty...); }
};
