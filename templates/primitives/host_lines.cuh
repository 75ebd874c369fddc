// The lines of a tile on the CPU.

//: Inside
// The cells of a line that lie inside their stage, from `first` to before `stop`.
struct Inside {
  int first, stop;
  Inside(int64 start, int length, int64 size, bool has_any)
      : first(max(min(-start, length), 0)), stop(has_any ? max(min(size - start, length), first) : first) {}
  int skip(int cell) const { return cell == first ? stop : cell; }
};

//: Vectors
// Walks a line in whole vectors. The last overlaps the one before, so that no lanes are left to scalar code.
template <int LANES, int CHANNELS, int MOST = 1 << 30>
struct Vectors {
  int first, stop, end, lanes = LANES;
  Vectors(int first_point, int end_point) : stop(first_point * CHANNELS), end(end_point * CHANNELS) {
    while (lanes > max(end - stop, 1)) lanes /= 2;
    advance();
  }
  bool exists() const { return first < stop; }
  void advance() {
    const int rest = end - stop, length = rest == 0 ? 0 : min(max(rest & -lanes, lanes), MOST);
    first = min(stop, end - length), stop = first + length;
  }
};
