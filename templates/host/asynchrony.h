// What runs by itself on a GPU: copies to shared memory, the barriers that count them, and wgmma.
//
// Each does its work at once, but stays in flight until the wait that covers it. Whatever could tell the
// difference meanwhile is a fault, so no verdict depends on the order in which threads happen to run.
#pragma once
#include <tuple>

#include "scheduler.h"

namespace kgen {
namespace {

constexpr int WARPGROUP = 4, CHUNK = 16, BLOCK_REGISTERS = 65536, MOST_COUNTED = (1 << 20) - 1;

struct Copy {
  size_t byte;
  int size;
  uint32_t group;
  // When a barrier was told of it.
  uint32_t announced;
};

// A word of a thread's stack. Products are numbered from 1 in each warp.
struct Register {
  uint32_t product = 0, fences_before_use = 0;
  bool is_sum = false;
};

struct ThreadWork {
  std::vector<Copy> copies;
  size_t announced_copies = 0;
  uint32_t copy_groups = 0;
  void* last_copy = nullptr;
  std::vector<Register> registers;
};

struct WarpWork {
  // The agent of the copies that it has told barriers of.
  int copier = -1;
  // When each product was awaited, and the last product of each group.
  std::vector<uint32_t> awaited{0}, groups;
  uint32_t finished = 0, fences = 0;
  size_t instructions = 0;
  int registers = 0;
  void* last_instruction = nullptr;
};

// Its line, and whatever else all of a warpgroup's threads must agree on.
using Instruction = std::tuple<int, uint64_t, uint64_t, bool>;

// The last write to a block's shared memory by an agent that is no warp.
struct Delivery {
  uint32_t rank, time;
  int thread;
  void* code;
};

struct {
  std::vector<ThreadWork> threads;
  std::vector<WarpWork> warps;
  std::map<int, std::vector<Instruction>> warpgroups;
  std::map<int, Delivery> deliveries;
} work;

int block_warps() { return run.launch->threads / WARP; }

// Most kernels start nothing, and so pay for none of this.
WarpWork& warp_work() {
  work.warps.resize(run.clocks.size());
  return work.warps[cluster_warp()];
}

ThreadWork& thread_work() {
  work.threads.resize(run.clocks.size() * WARP);
  return work.threads[cluster_thread()];
}

int new_agent() {
  for (Clock& clock : run.clocks) clock.seen.push_back(0);
  return run.clocks[0].seen.size() - 1;
}

void deliver(Block& block, size_t byte, int size, Touch by, void* code) {
  for (int i = 0; i < size; ++i) block.shared[byte + i].written = by;
  if (by.thread >= Touch::COPY && by.time != IN_FLIGHT) work.deliveries[by.agent] = {block.rank, by.time, run.now.thread, code};
}

// The copy engine and the tensor cores see a thread's write only through a fence.
void require_fence(Block& block, size_t byte, int size, const char* complaint, void* code) {
  const Clock& clock = run.clocks[cluster_warp()];
  for (int i = 0; i < size; ++i) {
    if (!clock.has_fenced(block.shared[byte + i].written)) fail(complaint, code);
  }
}

// Barriers.

void count_at(PhaseBarrier& barrier, int arrived, int64_t bytes, void* code) {
  const Clock& clock = run.clocks[cluster_warp()];
  if (clock.seen[barrier.agent] < barrier.ended || barrier.pending < arrived) {
    fail("barrier race: this may count towards the phase before, which is not known to have ended", code);
  }
  barrier.gathered.catch_up(clock);
  barrier.gathered.seen[cluster_warp()] = ++run.time;
  if (!barrier.count(arrived, bytes, run.time)) return;
  for (const auto& [warp, wait] : barrier.waits) {
    if (wait.time < barrier.released.seen[warp]) continue;
    move_to(wait.thread);
    fail("barrier race: the next phase may end before this wait begins, which would then hang", wait.code);
  }
  barrier.waits.clear();
}

// Copies by threads.

void start_copy(size_t byte, int size, void* code) {
  ThreadWork& own = thread_work();
  own.copies.push_back({byte, size, own.copy_groups, IN_FLIGHT});
  own.last_copy = code;
  deliver(*run.block, byte, size, {Touch::COPY, 0, IN_FLIGHT}, code);
}

// Whoever waits for the barrier's phase will see this thread's copies so far, and nobody else will.
void announce_copies(PhaseBarrier& barrier, void* code) {
  ThreadWork& own = thread_work();
  int& copier = warp_work().copier;
  if (copier < 0) copier = new_agent();
  for (; own.announced_copies < own.copies.size(); ++own.announced_copies) {
    Copy& copy = own.copies[own.announced_copies];
    deliver(*run.block, copy.byte, copy.size, {Touch::COPY, uint16_t(copier), copy.announced = run.time}, own.last_copy);
  }
  barrier.gathered.catch_up(run.clocks[cluster_warp()]);
  barrier.gathered.seen[copier] = ++run.time;
  count_at(barrier, 1, 0, code);
}

void await_copies(uint32_t pending) {
  ThreadWork& own = thread_work();
  size_t done = 0;
  for (; done < own.copies.size() && own.copies[done].group + pending < own.copy_groups; ++done) {
    const Copy& copy = own.copies[done];
    if (copy.announced == IN_FLIGHT) {
      deliver(*run.block, copy.byte, copy.size, touch_now(), nullptr);
    } else {
      uint32_t& seen = run.clocks[cluster_warp()].seen[warp_work().copier];
      seen = std::max(seen, copy.announced + 1);
    }
  }
  own.copies.erase(own.copies.begin(), own.copies.begin() + done);
  own.announced_copies -= std::min(done, own.announced_copies);
}

// Warpgroups.

// Called for each lane of a warp in turn.
void agree_in_warpgroup(const Instruction& instruction, int lane) {
  WarpWork& warp = warp_work();
  std::vector<Instruction>& agreed = work.warpgroups[cluster_warp() - run.now.thread / WARP % WARPGROUP];
  if (lane == 0 && warp.instructions++ == agreed.size()) agreed.push_back(instruction);
  warp.last_instruction = run.fiber->code;
  if (instruction == agreed[warp.instructions - 1]) return;
  run.now.thread += lane;
  fail("divergent warpgroup: its threads differ in this instruction, or in its operands", run.fiber->code);
}

void begin_products(int) {
  thread_work();
  ++warp_work().fences;
  for (int lane = 0; lane < WARP; ++lane) run.block->fibers[run.now.thread + lane]->has_products = true;
}

void commit_products(int) { warp_work().groups.push_back(warp_work().awaited.size() - 1); }

void await_products(int pending) {
  WarpWork& warp = warp_work();
  if (int(warp.groups.size()) <= pending) return;
  while (warp.finished < warp.groups.end()[-1 - pending]) warp.awaited[++warp.finished] = run.time;
  warp.groups.erase(warp.groups.begin(), warp.groups.end() - pending);
}

// Visits the words of a thread's stack that hold some bytes.
template <typename Visit>
void each_register(int thread, const void* first, size_t bytes, Visit visit) {
  std::vector<Register>& registers = work.threads[run.block->rank * run.launch->threads + thread].registers;
  const size_t depth = run.block->fibers[thread]->stack + STACK_BYTES - 1 - static_cast<const char*>(first);
  if (depth >= STACK_BYTES) fail("a wgmma's sums or A are not in registers", run.fiber->code);
  if (registers.size() <= depth / 4) registers.resize(depth / 4 + 1);
  for (size_t word = (depth + 1 - bytes) / 4; word <= depth / 4; ++word) visit(registers[word]);
}

void access_registers(const void* first, int size, bool write, void* code) {
  const WarpWork& warp = work.warps[cluster_warp()];
  each_register(run.now.thread, first, size, [&](Register& own) {
    if (own.product > warp.finished) {
      fail(own.is_sum ? "use of the sums of a wgmma that has not been awaited"
                      : "use of the A registers of a wgmma that has not been awaited", code);
    }
    if (own.product && own.is_sum && !write) fail("read of a wgmma's sums with no `settle` since its wait", code);
    own = {0, warp.fences};
  });
}

// Until then the compiler may move a read of the sums above their wait.
void settle(const void* first, size_t bytes) {
  each_register(run.now.thread, first, bytes, [](Register& own) {
    if (own.product <= warp_work().finished) own.product = 0;
  });
}

void take_for_product(int thread, const void* first, size_t bytes, bool are_sums) {
  const WarpWork& warp = warp_work();
  each_register(thread, first, bytes, [&](Register& own) {
    if (own.fences_before_use == warp.fences) fail("wgmma with no `begin_products` since its registers were used", run.fiber->code);
    own.product = warp.awaited.size() - 1, own.is_sum = are_sums;
  });
}

void start_product(void* const* lanes) {
  thread_work();
  warp_work().awaited.push_back(IN_FLIGHT);
  run.block->product_reads.resize((run.launch->shared_bytes / CHUNK + 1) * block_warps());
  for (int lane = 0; lane < WARP; ++lane) {
    const Product& own = *static_cast<Product*>(lanes[lane]);
    take_for_product(run.now.thread + lane, own.sums, own.count * 4, true);
    if (own.registers) take_for_product(run.now.thread + lane, own.registers, 16, false);
  }
}

void note_product_read(size_t offset) {
  run.block->product_reads[offset / CHUNK * block_warps() + run.now.thread / WARP] = warp_work().awaited.size() - 1;
}

// Before a write to dynamic shared memory.
void require_products_done(const Block& block, size_t offset, int size, void* code) {
  const int warps = block_warps(), own = cluster_warp();
  for (size_t chunk = offset / CHUNK; chunk <= (offset + size - 1) / CHUNK; ++chunk) {
    for (int w = 0; w < warps; ++w) {
      const uint32_t product = block.product_reads[chunk * warps + w], warp = block.rank * warps + w;
      const uint32_t awaited = work.warps[warp].awaited[product];
      if (product && (awaited == IN_FLIGHT || (warp != own && awaited >= run.clocks[own].seen[warp]))) {
        fail("shared-memory race: a wgmma may still be reading here", code);
      }
    }
  }
}

// A kernel that moves registers starts with as many as one block can have.
int registers_at_launch() { return std::min<int>(BLOCK_REGISTERS / run.launch->threads / 8 * 8, 256); }

// Takes up to `count` registers for each thread, or gives up all but `-count`.
void move_registers(int count) {
  int& registers = warp_work().registers;
  const int before = registers ? registers : registers_at_launch();
  if (count > 0 ? count < before : -count > before) fail("a warp takes fewer registers than it has, or keeps more", run.fiber->code);
  registers = std::abs(count);
}

// The end of a cluster.

void require_warps_done() {
  for (size_t first = 0; first < work.warps.size(); first += block_warps()) {
    int spare_registers = 0;
    for (int w = 0; w < block_warps(); ++w) {
      if (const int registers = work.warps[first + w].registers) spare_registers += registers_at_launch() - registers;
    }
    for (int w = 0; w < block_warps(); ++w) {
      const WarpWork& warp = work.warps[first + w];
      const auto require = [&](bool holds, const char* complaint) {
        if (!holds) move_to((first + w) * WARP), fail(complaint, warp.last_instruction);
      };
      for (int other = w / WARPGROUP * WARPGROUP; warp.instructions && other < (w / WARPGROUP + 1) * WARPGROUP; ++other) {
        require(other < block_warps() && work.warps[first + other].instructions >= warp.instructions,
                "divergent warpgroup: not all four of its warps reach this");
      }
      require(warp.finished + 1 == warp.awaited.size(), "the kernel ends with a wgmma in flight");
      require(spare_registers >= 0 || warp.registers <= registers_at_launch(),
              "deadlock: the block's warps take more registers than they give up");
    }
  }
}

void require_all_done() {
  const char* const complaint = "the kernel ends with a copy in flight";
  require_warps_done();
  for (size_t thread = 0; thread < work.threads.size(); ++thread) {
    const ThreadWork& own = work.threads[thread];
    if (own.announced_copies < own.copies.size()) move_to(thread), fail(complaint, own.last_copy);
  }
  for (const auto& [agent, last] : work.deliveries) {
    const auto clocks = run.clocks.begin() + last.rank * block_warps();
    const auto has_seen = [agent = agent, time = last.time](const Clock& clock) { return clock.seen[agent] > time; };
    if (std::none_of(clocks, clocks + block_warps(), has_seen)) {
      move_to(last.rank * run.launch->threads + last.thread), fail(complaint, last.code);
    }
  }
}

}  // namespace
}  // namespace kgen
