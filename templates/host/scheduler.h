// The emulated machine: a fiber for each thread of a cluster, run until it must wait for the others.
#pragma once
#include <dlfcn.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <new>

#include "checks.h"
#include "emulator.h"

namespace kgen {

struct Launch {
  void (*entry)(const uint64_t*);
  const uint64_t* arguments;
  int64_t blocks, threads, cluster, shared_bytes, starts_early;
};

struct Fault {
  const char* what;
  // `code` is relative to the kernel's library, and `region` is the array that was nearest.
  int64_t launch, block, thread, code, region, offset, is_write, lacks_memory;
};

namespace {

constexpr size_t STACK_BYTES = 256 << 10;
constexpr int WARP = 32;

enum class Wait { NOTHING, WARP, PHASE, BLOCK, CLUSTER, DONE };

// What a warp does together, given the argument of each lane.
using Collective = void (*)(void* const* lanes);

struct Fiber {
  jmp_buf start, resume;
  char* stack;
  bool started, is_early, has_products;
  uint16_t warp_barriers;
  Wait wait;
  int line;
  void* code;
  Collective collective;
  void* argument;
  const PhaseBarrier* barrier;
  uint32_t parity;
};

struct alignas(1024) Kilobyte {
  char bytes[1024];
};

struct Block {
  uint32_t index, rank, barriers;
  Wait wait;
  Fiber** fibers;
  // Static shared memory while another block runs, and dynamic shared memory.
  std::vector<char> saved;
  std::vector<Kilobyte> dynamic;
  // One for each static byte, and then one for each dynamic one.
  std::vector<SharedByte> shared;
  std::map<size_t, PhaseBarrier> phase_barriers;
  // For each 16 dynamic bytes, the last wgmma of each warp that read them.
  std::vector<uint32_t> product_reads;

  char* dynamic_begin() { return reinterpret_cast<char*>(dynamic.data()); }
};

struct {
  const Module* module;
  const Launch* launch;
  const Region* regions;
  int region_count;
  // By where each region ends, the first that overlaps it.
  std::map<uintptr_t, int> first_at_end;
  Fault* fault;
  std::vector<std::vector<Stamp>> writes;
  std::vector<Ordering> orderings;
  WarpOrderings warp_orderings;
  std::vector<Block> cluster;
  std::vector<Fiber*> fibers;
  Block* block;
  Fiber* fiber;
  Stamp now;
  uint32_t time;
  std::vector<Clock> clocks;
  bool backwards, progressed;
  jmp_buf scheduler, abort;
} run;

char* library_base(const void* address) {
  Dl_info info;
  return dladdr(address, &info) ? static_cast<char*>(info.dli_fbase) : nullptr;
}

[[noreturn]] void fail(const char* what, void* code, int region = -1, uintptr_t address = 0, bool write = false) {
  const int64_t offset = region < 0 ? 0 : address - run.regions[region].begin;
  const int64_t call = static_cast<char*>(code) - library_base(run.module) - 1;
  *run.fault = {what, run.now.launch, run.now.block, run.now.thread, call, region, offset, write};
  _longjmp(run.abort, 1);
}

// Fibers.

void fiber_main() {
  if (!_setjmp(run.fiber->start)) _longjmp(run.scheduler, 1);
  run.fiber->is_early = run.launch->starts_early, run.fiber->has_products = false;
  run.now.warp_barriers = run.fiber->warp_barriers = 0;
  try {
    run.launch->entry(run.launch->arguments);
  } catch (const std::bad_alloc&) {
    run.fault->lacks_memory = true;
  }
  if (run.fault->lacks_memory) _longjmp(run.abort, 1);
  run.fiber->wait = Wait::DONE;
  _longjmp(run.scheduler, 1);
}

void add_fiber() {
  void* const stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (stack == MAP_FAILED) throw std::bad_alloc();
  run.fibers.push_back(run.fiber = new Fiber{});
  run.fiber->stack = static_cast<char*>(stack);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(run.scheduler)) setcontext(&context);
}

void remove_fibers() {
  for (Fiber* fiber : run.fibers) munmap(fiber->stack, STACK_BYTES), delete fiber;
  run.fibers.clear();
}

void resume(int thread) {
  Fiber* const fiber = run.fiber = run.block->fibers[thread];
  run.now.thread = thread;
  run.now.warp_barriers = run.block->fibers[thread]->warp_barriers;
  const bool started = fiber->started;
  fiber->started = run.progressed = true;
  if (!_setjmp(run.scheduler)) _longjmp(started ? fiber->resume : fiber->start, 1);
}

void wait_for(Wait wait, int line, void* code) {
  Fiber* const fiber = run.fiber;
  fiber->wait = wait, fiber->line = line, fiber->code = code;
  if (!_setjmp(fiber->resume)) _longjmp(run.scheduler, 1);
}

// Scheduling.

// What `count` threads are waiting for, once it is clear that they agree.
Wait agreed(int first, int count, const char* complaint) {
  Fiber** const fibers = run.block->fibers + first;
  for (int t = 1; t < count; ++t) {
    const bool done = fibers[t]->wait == Wait::DONE;
    if (fibers[t]->wait != fibers[0]->wait || (!done && fibers[t]->line != fibers[0]->line)) {
      run.now.thread = first + (done ? 0 : t);
      fail(complaint, run.block->fibers[run.now.thread]->code);
    }
  }
  return fibers[0]->wait;
}

int cluster_thread() { return run.block->rank * run.launch->threads + run.now.thread; }
int cluster_warp() { return cluster_thread() / WARP; }
Touch touch_now() { return {int16_t(cluster_thread()), uint16_t(cluster_warp()), run.time}; }

// Makes a fault name another thread of the cluster.
void move_to(int thread) {
  run.now.block = run.cluster[thread / run.launch->threads].index, run.now.thread = thread % run.launch->threads;
}

// Orders all that these warps have done before all that they will do.
void synchronise(int first_warp, int warps) {
  Clock& lead = run.clocks[first_warp];
  for (int warp = first_warp + 1; warp < first_warp + warps; ++warp) lead.catch_up(run.clocks[warp]);
  std::fill_n(lead.seen.begin() + first_warp, warps, ++run.time);
  std::fill_n(run.clocks.begin() + first_warp + 1, warps - 1, lead);
}

bool can_run(const Fiber* fiber) {
  return fiber->wait == Wait::NOTHING || (fiber->wait == Wait::PHASE && fiber->barrier->phase != fiber->parity);
}

bool any_waits(Fiber* const* fibers, int count, Wait wait) {
  return std::any_of(fibers, fibers + count, [&](Fiber* fiber) { return fiber->wait == wait; });
}

void release(Fiber* const* fibers, int count) {
  for (int t = 0; t < count; ++t) fibers[t]->wait = Wait::NOTHING;
}

void run_warp(int first) {
  Fiber** const lanes = run.block->fibers + first;
  for (;;) {
    for (int i = 0; i < WARP; ++i) {
      const int lane = run.backwards ? WARP - 1 - i : i;
      if (can_run(lanes[lane])) resume(first + lane);
    }
    if (any_waits(lanes, WARP, Wait::PHASE) || !any_waits(lanes, WARP, Wait::WARP)) return;
    agreed(first, WARP, "divergent shuffle: not every lane of the warp reaches it");
    void* arguments[WARP];
    for (int i = 0; i < WARP; ++i) arguments[i] = lanes[i]->argument;
    run.fiber = lanes[0], run.now.thread = first;
    lanes[0]->collective(arguments);
    release(lanes, WARP);
  }
}

// Until it exits, or waits for its cluster or for a phase that none of its own threads can end.
void run_block(Block& block) {
  const int threads = run.launch->threads;
  run.block = &block, run.now.block = block.index;
  std::memcpy(run.module->shared_begin, block.saved.data(), block.saved.size());
  do {
    run.now.barriers = block.barriers;
    for (int t = 0; t < threads; t += WARP) run_warp(run.backwards ? threads - WARP - t : t);
    block.wait = any_waits(block.fibers, threads, Wait::PHASE)
                     ? Wait::PHASE
                     : agreed(0, threads, "divergent barrier: not every thread of the block reaches it");
    if (block.wait == Wait::BLOCK || block.wait == Wait::CLUSTER) ++block.barriers;
    if (block.wait == Wait::BLOCK) synchronise(block.rank * threads / WARP, threads / WARP), release(block.fibers, threads);
  } while (std::any_of(block.fibers, block.fibers + threads, can_run));
  std::memcpy(block.saved.data(), run.module->shared_begin, block.saved.size());
}

void run_cluster(uint32_t first) {
  const size_t bytes = run.module->shared_end - run.module->shared_begin;
  const int threads = run.launch->threads, warps = run.launch->cluster * threads / WARP;
  run.time = 0;
  run.clocks.assign(warps, Clock{std::vector<uint32_t>(warps)});
  for (int rank = 0; rank < run.launch->cluster; ++rank) {
    Block& block = run.cluster[rank];
    block.index = first + rank, block.rank = rank, block.barriers = 1, block.wait = Wait::NOTHING;
    block.fibers = run.fibers.data() + rank * threads;
    block.saved.assign(bytes, '\xab');
    block.dynamic.resize(run.launch->shared_bytes / sizeof(Kilobyte) + 1);
    block.shared.assign(bytes + run.launch->shared_bytes, {});
    block.phase_barriers.clear(), block.product_reads.clear();
    for (int t = 0; t < threads; ++t) block.fibers[t]->started = false;
  }
  const auto blocks_at = [](Wait wait) {
    return std::count_if(run.cluster.begin(), run.cluster.end(), [&](const Block& block) { return block.wait == wait; });
  };
  for (release(run.fibers.data(), warps * WARP);;) {
    run.progressed = false;
    for (Block& block : run.cluster) {
      if (std::any_of(block.fibers, block.fibers + threads, can_run)) run_block(block);
    }
    if (blocks_at(Wait::DONE) == run.launch->cluster) return;
    if (blocks_at(Wait::CLUSTER) == run.launch->cluster) {
      synchronise(0, warps), release(run.fibers.data(), warps * WARP);
    } else if (!run.progressed) {
      fail(blocks_at(Wait::PHASE) ? "deadlock: waiting for a phase of a barrier that nothing will end"
                                  : "divergent barrier: not every block of the cluster reaches it", run.fiber->code);
    }
  }
}

}  // namespace
}  // namespace kgen
