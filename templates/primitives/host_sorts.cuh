// Orderings on the CPU, which sort no more of a row than is read.

//: sort_first sort_for_median sort_for_mode
#include <algorithm>
template <typename Key>
inline void sort_first(Key* keys, uint32 count, uint64 wanted) {
  if (wanted < count) std::nth_element(keys, keys + wanted, keys + count);
  std::sort(keys, keys + min(wanted, count));
}
// Puts the two middle keys and the last in their places.
template <typename Key>
inline void sort_for_median(Key* keys, uint32 count) {
  if (count < 2) return;
  Key *const upper = keys + count / 2, *const end = keys + count;
  std::nth_element(keys, upper, end);
  std::iter_swap(upper - 1, std::max_element(keys, upper));
  if (upper + 1 < end) std::iter_swap(end - 1, std::max_element(upper + 1, end));
}
// The first of the most frequent keys.
template <typename Key>
inline Key sort_for_mode(Key* keys, uint32 count) {
  std::sort(keys, keys + count);
  uint32 best = 0, longest = 0;
  for (uint32 i = 0; i < count; ++i) {
    if (i >= longest && keys[i - longest] == keys[i]) best = i, ++longest;
  }
  return keys[best];
}
