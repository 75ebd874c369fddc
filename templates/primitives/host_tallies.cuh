// The CPU's cells for a scatter. Each thread has its own, which start as zeros.

//: HostSum
template <typename Number>
struct HostSum {
  Number sum;
  void add(Number x) { sum += x; }
  void merge(HostSum other) { sum += other.sum; }
  Number value() const { return sum; }
};

//: CompensatedSum
// A sum of doubles, and the sum of what each of its additions lost.
struct CompensatedSum {
  double sum, lost;
  void add(double x) {
    const double both = sum + x, taken = both - sum;
    const double error = (sum - (both - taken)) + (x - taken);
    // Stored as one vector with `lost`, the next addition would wait for all of this.
    *const_cast<volatile double*>(&sum) = both;
    lost += error;
  }
  void merge(CompensatedSum other) { add(other.sum), lost += other.lost; }
  double value() const { return isfinite(lost) ? sum + lost : sum; }
};

//: HostLargest
// A maximum, as an unsigned key in which NaN always wins.
template <typename T>
struct HostLargest {
  using Order = Ordering<T, false>;
  uint64 key;
  void add(T x) { merge({Order::key(x, false)}); }
  void merge(HostLargest other) { key = max(key, other.key); }
  T value(T empty = Order::value(0)) const { return key == 0 ? empty : Order::value(key); }
};

//: HostDepositor
template <typename Cell>
struct HostDepositor {
  Cell* const cells;
  HostDepositor(uint64* memory, int64 first, int64 count) : cells(reinterpret_cast<Cell*>(memory) + first) {
    __builtin_memset(cells, 0, count * sizeof(Cell));
  }
  template <typename T>
  void add(int64 cell, T x) const { cells[cell].add(x); }
  // A prefetch may name any address.
  void expect(uint64 cell) const { __builtin_prefetch((const void*)(uint64(cells) + cell * sizeof(Cell)), 1); }
};

//: HostTotals
// Adds up the parts in order.
template <typename Cell>
struct HostTotals {
  const uint64* memory;
  uint64 parts, apart;
  template <typename... Fill>
  auto take(int64 cell, Fill... empty) const {
    Cell total = reinterpret_cast<const Cell*>(memory)[cell];
    for (uint64 part = 1; part < parts; ++part) total.merge(reinterpret_cast<const Cell*>(memory + part * apart)[cell]);
    return total.value(empty...);
  }
};
