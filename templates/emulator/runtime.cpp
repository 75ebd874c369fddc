// Runs a kernel on the CPU, with each of a block's threads as a fiber.
//
// Kernels are built with -fsanitize=thread but never linked to that runtime. The hooks at the end of
// this file see every access first, so a faulty kernel is stopped before it does any harm.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#include "runtime.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>

#include "checks.h"

namespace kgen {

struct Launch {
  void (*entry)(const uint64_t*);
  const uint64_t* arguments;
  int64_t blocks, threads, cluster;
};

struct Fault {
  const char* what;
  // `code` is relative to the kernel's library, and `region` is the array that was nearest.
  int64_t launch, block, thread, code, region, offset, is_write;
};

namespace {

constexpr size_t STACK_BYTES = 256 << 10;
constexpr int WARP = 32;

enum class Wait { NOTHING, WARP, BLOCK, CLUSTER, DONE };

struct Fiber {
  jmp_buf start, resume;
  char* stack;
  bool started;
  Wait wait;
  int line, lane;
  unsigned value;
  void* code;
};

struct Block {
  uint32_t index, barriers;
  bool exited;
  Fiber** fibers;
  std::vector<char> saved;
  std::vector<SharedByte> shared;
};

struct {
  const Module* module;
  const Launch* launch;
  const Region* regions;
  int region_count;
  Fault* fault;
  std::vector<std::vector<Stamp>> writes;
  std::vector<Ordering> orderings;
  std::vector<Block> cluster;
  std::vector<Fiber*> fibers;
  Block* block;
  Fiber* fiber;
  Stamp now;
  bool backwards;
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
  run.launch->entry(run.launch->arguments);
  run.fiber->wait = Wait::DONE;
  _longjmp(run.scheduler, 1);
}

void add_fiber() {
  run.fibers.push_back(run.fiber = new Fiber);
  void* const stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  run.fiber->stack = static_cast<char*>(stack);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(run.scheduler)) setcontext(&context);
}

void resume(int thread) {
  Fiber* const fiber = run.fiber = run.block->fibers[thread];
  run.now.thread = thread;
  const bool started = fiber->started;
  fiber->started = true;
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

void run_warp(int first) {
  Fiber** const lanes = run.block->fibers + first;
  for (;;) {
    for (int i = 0; i < WARP; ++i) resume(first + (run.backwards ? WARP - 1 - i : i));
    if (std::none_of(lanes, lanes + WARP, [](Fiber* lane) { return lane->wait == Wait::WARP; })) return;
    agreed(first, WARP, "divergent shuffle: not every lane of the warp reaches it");
    unsigned values[WARP], votes = 0;
    for (int i = 0; i < WARP; ++i) votes |= unsigned(lanes[i]->value != 0) << i;
    for (int i = 0; i < WARP; ++i) values[i] = lanes[i]->lane < 0 ? votes : lanes[lanes[i]->lane % WARP]->value;
    for (int i = 0; i < WARP; ++i) lanes[i]->value = values[i];
  }
}

// Until it exits or waits for its cluster.
Wait run_block(Block& block) {
  const int threads = run.launch->threads;
  run.block = &block, run.now.block = block.index;
  std::memcpy(run.module->shared_begin, block.saved.data(), block.saved.size());
  Wait wait;
  do {
    run.now.barriers = ++block.barriers;
    for (int t = 0; t < threads; t += WARP) run_warp(run.backwards ? threads - WARP - t : t);
    wait = agreed(0, threads, "divergent barrier: not every thread of the block reaches it");
  } while (wait == Wait::BLOCK);
  std::memcpy(block.saved.data(), run.module->shared_begin, block.saved.size());
  block.exited = wait == Wait::DONE;
  return wait;
}

void run_cluster(uint32_t first) {
  const size_t bytes = run.module->shared_end - run.module->shared_begin;
  for (int rank = 0; rank < run.launch->cluster; ++rank) {
    Block& block = run.cluster[rank];
    block.index = first + rank, block.barriers = 0, block.exited = false;
    block.fibers = run.fibers.data() + rank * run.launch->threads;
    block.saved.assign(bytes, '\xab');
    block.shared.assign(bytes, {});
    for (int t = 0; t < run.launch->threads; ++t) block.fibers[t]->started = false;
  }
  for (Wait wait = Wait::CLUSTER; wait == Wait::CLUSTER;) {
    wait = run_block(run.cluster[0]);
    for (int rank = 1; rank < run.launch->cluster; ++rank) {
      if (run_block(run.cluster[rank]) != wait) {
        fail("divergent barrier: not every block of the cluster reaches it", run.fiber->code);
      }
    }
  }
}

// Accesses.

int nearest_region(uintptr_t address) {
  const auto distance = [&](const Region& r) { return address < r.begin ? r.begin - address : address - std::min(address, r.end); };
  const auto closer = [&](const Region& a, const Region& b) { return distance(a) < distance(b); };
  return std::min_element(run.regions, run.regions + run.region_count, closer) - run.regions;
}

void access(const void* pointer, int size, bool write, void* code) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  const auto inside = [&](const char* begin, size_t bytes) {
    return address - reinterpret_cast<uintptr_t>(begin) < bytes && address - reinterpret_cast<uintptr_t>(begin) + size <= bytes;
  };
  if (inside(run.fiber->stack, STACK_BYTES)) return;
  if (inside(run.module->shared_begin, run.block->shared.size())) {
    SharedByte* const bytes = &run.block->shared[static_cast<const char*>(pointer) - run.module->shared_begin];
    for (int i = 0; i < size; ++i) {
      if (const char* what = check_shared(bytes[i], run.now, write)) fail(what, code);
    }
    return;
  }
  for (int r = 0; r < run.region_count; ++r) {
    const Region& region = run.regions[r];
    if (!region.contains(address, size) || (write && region.role == Region::INPUT)) continue;
    if (region.role == Region::INPUT || region.role == Region::ZEROED) return;
    Stamp* const stamps = &run.writes[r][(address - region.begin) / region.item_size];
    for (int i = 0; i * region.item_size < size; ++i) {
      if (const char* what = check_global(stamps[i], run.now, write, run.orderings)) fail(what, code, r, address, write);
    }
    return;
  }
  for (const Block& other : run.cluster) {
    if (write || !inside(other.saved.data(), other.saved.size())) continue;
    const SharedByte& byte = other.shared[static_cast<const char*>(pointer) - other.saved.data()];
    if (other.exited) fail("read of the shared memory of a block that has exited", code);
    if (byte.writer < 0) fail("uninitialised read of another block's shared memory", code);
    return;
  }
  if (!write && library_base(pointer) == library_base(run.module)) return;  // The compiler's constants.
  fail("out-of-bounds access", code, nearest_region(address), address, write);
}

void check_outputs_written() {
  for (int r = 0; r < run.region_count; ++r) {
    const auto written = std::count_if(run.writes[r].begin(), run.writes[r].end(), [](const Stamp& s) { return s.thread >= 0; });
    if (run.regions[r].role == Region::OUTPUT && written < run.regions[r].elements) {
      *run.fault = {"unwritten output", -1, 0, 0, 0, r, run.regions[r].elements - written, 1};
    }
  }
}

}  // namespace

extern "C" {

// Leaves `fault->what` null if all went well. The seed picks the order of blocks and of threads.
void kgen_run(const Module* module, const Launch* launches, int launch_count, const Region* regions,
              int region_count, unsigned seed, Fault* fault) {
  run.module = module, run.regions = regions, run.region_count = region_count, run.fault = fault;
  run.writes.assign(region_count, {});
  for (int r = 0; r < region_count; ++r) {
    const Region& region = regions[r];
    if (region.role != Region::INPUT) run.writes[r].resize((region.end - region.begin) / region.item_size);
  }
  static std::vector<uint32_t> order;  // Static, since a fault jumps out past any destructor.
  std::minstd_rand random(seed + 1);
  run.backwards = seed % 2;
  if (!_setjmp(run.abort)) {
    for (int i = 0; i < launch_count; ++i) {
      const Launch& launch = *(run.launch = &launches[i]);
      while (int64_t(run.fibers.size()) < launch.threads * launch.cluster) add_fiber();
      run.now.launch = i;
      run.cluster.resize(launch.cluster);
      run.orderings.assign(launch.blocks, {});
      order.resize(launch.blocks / launch.cluster);
      std::iota(order.begin(), order.end(), 0);
      std::shuffle(order.begin(), order.end(), random);
      for (const uint32_t cluster : order) run_cluster(cluster * launch.cluster);
    }
    check_outputs_written();
  }
  run.writes.clear();
}

#define CALLER __builtin_return_address(0)

Index kgen_thread_index() { return {unsigned(run.now.thread)}; }
Index kgen_block_index() { return {run.now.block}; }
void kgen_block_barrier(int line) { wait_for(Wait::BLOCK, line, CALLER); }
void kgen_cluster_barrier(int line) { wait_for(Wait::CLUSTER, line, CALLER); }

unsigned kgen_shuffle(unsigned value, int lane, int line) {
  run.fiber->value = value, run.fiber->lane = lane;
  wait_for(Wait::WARP, line, CALLER);
  return run.fiber->value;
}

void kgen_fence() {
  Ordering& ordering = run.orderings[run.now.block];
  ordering.fenced = run.now;
  ordering.acquired = ordering.has_atomic;
}

// Blocks run one after another, so what is not there yet never will be.
void kgen_wait_for_memory() { fail("deadlock: waiting for a block that has not started", CALLER); }

void kgen_atomic(void* address, int size) {
  access(address, size, false, CALLER);  // Atomics do not race each other, so each counts as a read.
  Ordering& ordering = run.orderings[run.now.block];
  if (ordering.fenced.thread == run.now.thread) ordering.released = ordering.fenced;
  ordering.has_atomic = true;
}

const void* kgen_in_cluster_block(const void* shared, int rank) {
  if (rank < 0 || rank >= run.launch->cluster) fail("out-of-bounds rank in a cluster", CALLER);
  const Block& other = run.cluster[rank];
  return &other == run.block ? shared : other.saved.data() + (static_cast<const char*>(shared) - run.module->shared_begin);
}

// The sanitizers' hooks.

#define ACCESS_HOOKS(size)                                                              \
  void __tsan_read##size(void* p) { access(p, size, false, CALLER); }                   \
  void __tsan_write##size(void* p) { access(p, size, true, CALLER); }                   \
  void __tsan_unaligned_read##size(void* p) { access(p, size, false, CALLER); }         \
  void __tsan_unaligned_write##size(void* p) { access(p, size, true, CALLER); }
ACCESS_HOOKS(1) ACCESS_HOOKS(2) ACCESS_HOOKS(4) ACCESS_HOOKS(8) ACCESS_HOOKS(16)

void __tsan_read_range(void* p, size_t size) { access(p, size, false, CALLER); }
void __tsan_write_range(void* p, size_t size) { access(p, size, true, CALLER); }

#define COPY_HOOK(name)                                  \
  void* name(void* to, const void* from, size_t size) {  \
    access(from, size, false, CALLER);                   \
    access(to, size, true, CALLER);                      \
    return std::memmove(to, from, size);                 \
  }
#define FILL_HOOK(name)                         \
  void* name(void* to, int byte, size_t size) { \
    access(to, size, true, CALLER);             \
    return std::memset(to, byte, size);         \
  }
COPY_HOOK(__tsan_memcpy) COPY_HOOK(__tsan_memmove) FILL_HOOK(__tsan_memset)
COPY_HOOK(__wrap_memcpy) COPY_HOOK(__wrap_memmove) FILL_HOOK(__wrap_memset)

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}

#define UNDEFINED(name, what) \
  void __ubsan_handle_##name() { fail(what, CALLER); }
UNDEFINED(type_mismatch_v1, "misaligned access")
UNDEFINED(out_of_bounds, "out-of-bounds index into a local or shared array")
UNDEFINED(add_overflow, "signed integer overflow")
UNDEFINED(sub_overflow, "signed integer overflow")
UNDEFINED(mul_overflow, "signed integer overflow")
UNDEFINED(negate_overflow, "signed integer overflow")
UNDEFINED(divrem_overflow, "integer division by zero, or overflow")
UNDEFINED(shift_out_of_bounds, "shift by too many bits")

}  // extern "C"
}  // namespace kgen
