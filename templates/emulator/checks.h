// Checks each memory access before it happens: bounds, races and reads of what nothing wrote.
#pragma once
#include <cstdint>
#include <vector>

namespace kgen {

constexpr int MAX_RANK = 64;

// An array, as `kgen/runtime/emulator.py` describes it.
struct Region {
  enum Role : int64_t { INPUT, OUTPUT, SCRATCH, ZEROED };
  uintptr_t begin, end;
  int64_t item_size, elements;
  Role role;
  // If the view has gaps: its dimensions, with the largest stride in bytes first.
  int64_t rank, lengths[MAX_RANK], strides[MAX_RANK];

  bool contains(uintptr_t address, int size) const {
    if (address < begin || address + size > end) return false;
    for (int byte = 0; rank > 0 && byte < size; byte += item_size) {
      int64_t rest = address + byte - begin;
      for (int d = 0; d < rank; ++d) {
        if (rest / strides[d] >= lengths[d]) return false;
        rest %= strides[d];
      }
      if (rest >= item_size) return false;
    }
    return true;
  }
};

// Who made an access, and after how many of its block's barriers.
struct Stamp {
  uint32_t launch = 0, block = 0;
  int32_t thread = -1;
  uint32_t barriers = 0;
};

// What a block has done that orders its accesses against other blocks'.
struct Ordering {
  Stamp fenced, released;
  bool has_atomic = false, acquired = false;
};

struct SharedByte {
  static constexpr int SEVERAL = -2;
  int writer = -1, reader = -1;
  uint32_t written = 0, read = 0;
};

// Each returns what is wrong, or nothing.

inline const char* check_shared(SharedByte& byte, const Stamp& now, bool write) {
  if (byte.writer >= 0 && byte.writer != now.thread && byte.written == now.barriers) {
    return "shared-memory race: another thread wrote here, with no barrier since";
  }
  const bool read_now = byte.reader != -1 && byte.read == now.barriers;
  if (write) {
    if (read_now && byte.reader != now.thread) {
      return "shared-memory race: another thread read here, with no barrier since";
    }
    byte.writer = now.thread, byte.written = now.barriers;
  } else {
    if (byte.writer < 0) return "uninitialised read of shared memory";
    byte.reader = read_now && byte.reader != now.thread ? SharedByte::SEVERAL : now.thread;
    byte.read = now.barriers;
  }
  return nullptr;
}

inline const char* check_global(Stamp& last, const Stamp& now, bool write, const std::vector<Ordering>& blocks) {
  if (!write && last.thread < 0) return "uninitialised read";
  if (last.thread >= 0 && last.launch == now.launch) {
    if (last.block == now.block) {
      if (last.thread != now.thread && last.barriers == now.barriers) {
        return "race: another thread wrote here, with no barrier since";
      }
    } else {
      const Stamp& release = blocks[last.block].released;
      const bool covered = release.thread == last.thread ? release.barriers >= last.barriers
                                                         : release.barriers > last.barriers;
      if (write || !covered || !blocks[now.block].acquired) {
        return "race: another block wrote here, with no fence and atomic between";
      }
    }
  }
  if (write) last = now;
  return nullptr;
}

}  // namespace kgen
