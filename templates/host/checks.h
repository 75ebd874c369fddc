// Checks each memory access before it happens: bounds, races and reads of what nothing wrote.
#pragma once
#include <algorithm>
#include <cstdint>
#include <map>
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

// Who made an access, and after how many of its warp's barriers and of its block's.
struct Stamp {
  uint32_t launch = 0, block = 0;
  int16_t thread = -1;
  uint16_t warp_barriers = 0;
  uint32_t barriers = 0;
};

// What a block has done that orders its accesses against other blocks'.
struct Ordering {
  Stamp fenced, released;
  bool has_atomic = false, acquired = false;
};

// The same for warps that hand work to each other without their blocks.
struct WarpOrderings {
  struct Warp {
    Stamp fenced, released, atomic, acquired;
  };
  std::map<std::pair<uint32_t, int>, Warp> warps;

  void fence(const Stamp& now) {
    Warp& warp = warps[{now.block, now.thread / 32}];
    warp.fenced = now;
    if (warp.atomic.thread == now.thread) warp.acquired = now;
  }
  void atomic(const Stamp& now) {
    const auto warp = warps.find({now.block, now.thread / 32});
    if (warp == warps.end() || warp->second.fenced.thread != now.thread) return;
    warp->second.released = warp->second.fenced, warp->second.atomic = now;
  }
  bool orders(const Stamp& last, const Stamp& now) const {
    const auto writer = warps.find({last.block, last.thread / 32}), reader = warps.find({now.block, now.thread / 32});
    if (writer == warps.end() || reader == warps.end()) return false;
    return precedes(last, writer->second.released) && precedes(reader->second.acquired, now);
  }
  static bool precedes(const Stamp& a, const Stamp& b) {
    return a.thread >= 0 && b.thread >= 0 && int16_t(b.warp_barriers - a.warp_barriers) >= (a.thread != b.thread);
  }
};

// The time of what nothing has waited for yet.
constexpr uint32_t IN_FLIGHT = -1;

// An access to shared memory. Threads are numbered across their cluster, and time counts barriers.
struct Touch {
  static constexpr int16_t COPY = 0x7ffe, COPY_ENGINE = 0x7fff;
  int16_t thread = -1;
  // Whose time orders it: a warp's, that of a warp's copies, or a barrier's.
  uint16_t agent = 0;
  uint32_t time = 0;
};

// For each agent, the time before which its accesses are ordered before some warp's next.
struct Clock {
  // `fenced` counts only orders that pass through a `fence_for_async`.
  std::vector<uint32_t> seen, fenced;

  static void raise(std::vector<uint32_t>& times, const std::vector<uint32_t>& others) {
    if (times.size() < others.size()) times.resize(others.size());
    for (size_t agent = 0; agent < others.size(); ++agent) times[agent] = std::max(times[agent], others[agent]);
  }
  void catch_up(const Clock& other) { raise(seen, other.seen), raise(fenced, other.fenced); }
  void fence(int warp, uint32_t time) { raise(fenced, seen), fenced[warp] = time; }
  bool has_fenced(Touch write) const {
    return write.thread < 0 || write.thread == Touch::COPY_ENGINE || (write.agent < fenced.size() && write.time < fenced[write.agent]);
  }
};

// An mbarrier. What its arrivals had seen passes to whoever waits for their phase.
struct PhaseBarrier {
  struct Wait {
    int thread;
    uint32_t time;
    void* code;
  };
  int agent, arrivals, pending;
  int64_t bytes;
  // The parity of this phase, and when the one before ended.
  uint32_t phase, ended;
  Clock gathered, released;
  // Each warp's last wait for the phase before.
  std::map<int, Wait> waits;

  // Whether that ends the phase.
  bool count(int arrived, int64_t expected_bytes, uint32_t time) {
    pending -= arrived, bytes += expected_bytes;
    if (pending || bytes) return false;
    gathered.seen[agent] = ended = time;
    pending = arrivals, phase ^= 1, released = gathered;
    return true;
  }
};

struct SharedByte {
  // The last write, and the last reads of two different threads.
  Touch written, read[2];
};

// Each returns what is wrong, or nothing.

inline const char* check_shared(SharedByte& byte, Touch now, const Clock& clock, bool write) {
  const auto races = [&](Touch other) {
    return other.thread >= 0 && other.thread != now.thread && other.time >= clock.seen[other.agent];
  };
  if (races(byte.written)) {
    return byte.written.thread == Touch::COPY          ? "shared-memory race: a `copy_async` may still be writing here"
           : byte.written.thread == Touch::COPY_ENGINE ? "shared-memory race: the copy engine may still be writing here"
                                                       : "shared-memory race: another thread wrote here, with no barrier since";
  }
  if (write) {
    if (races(byte.read[0]) || races(byte.read[1])) {
      return "shared-memory race: another thread read here, with no barrier since";
    }
    byte.written = now;
  } else {
    if (byte.written.thread < 0) return "uninitialised read of shared memory";
    if (byte.read[0].thread != now.thread) byte.read[1] = byte.read[0];
    byte.read[0] = now;
  }
  return nullptr;
}

inline const char* check_global(Stamp& last, const Stamp& now, bool write, const std::vector<Ordering>& blocks,
                                const WarpOrderings& warps) {
  if (!write && last.thread < 0) return "uninitialised read";
  if (last.thread >= 0 && last.launch == now.launch && !warps.orders(last, now)) {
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
