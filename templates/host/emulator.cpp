// Runs a kernel on the CPU, with each of a block's threads as a fiber.
//
// Kernels are built with -fsanitize=thread but never linked to that runtime. The hooks at the end of
// this file see every access first, so a faulty kernel is stopped before it does any harm.
#undef _FORTIFY_SOURCE  // It forbids a jump to another stack.
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#include "emulator.h"

#include <exception>
#include <memory>
#include <numeric>
#include <random>

#include "asynchrony.h"
#include "matrices.h"
#include "scheduler.h"

namespace kgen {

// If `records` is set, each access to an array is noted there, so that tests can measure a kernel's traffic.
struct Trace {
  struct Record {
    int64_t launch, region, address, size, write;
  }* records;
  int64_t capacity, count;
};
extern "C" {
Trace kgen_trace;
}

namespace {

// Accesses.

int nearest_region(uintptr_t address) {
  const auto distance = [&](const Region& r) { return address < r.begin ? r.begin - address : address - std::min(address, r.end); };
  const auto closer = [&](const Region& a, const Region& b) { return distance(a) < distance(b); };
  return std::min_element(run.regions, run.regions + run.region_count, closer) - run.regions;
}

void access_shared(Block& block, size_t byte, int size, bool write, void* code) {
  if (write && !block.product_reads.empty() && byte >= block.saved.size()) {
    require_products_done(block, byte - block.saved.size(), size, code);
  }
  const Touch now = touch_now();
  for (int i = 0; i < size; ++i) {
    if (const char* what = check_shared(block.shared[byte + i], now, run.clocks[now.agent], write)) fail(what, code);
  }
}

// Where some bytes are among the running block's static and then dynamic ones, or -1.
ptrdiff_t shared_byte(const void* pointer, int size) {
  const auto offset_in = [&](const char* begin, size_t bytes) {
    const uintptr_t offset = reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(begin);
    return offset < bytes && offset + size <= bytes ? ptrdiff_t(offset) : -1;
  };
  const ptrdiff_t dynamic = offset_in(run.block->dynamic_begin(), run.launch->shared_bytes);
  return dynamic >= 0 ? run.block->saved.size() + dynamic : offset_in(run.module->shared_begin, run.block->saved.size());
}

// As the copy engine writes it, or a wgmma reads it.
char* dynamic_chunk(Block& block, size_t offset, bool write, void* code) {
  if (offset + CHUNK > run.launch->shared_bytes) fail("out-of-bounds access to shared memory", code);
  const size_t byte = block.saved.size() + offset;
  if (write) require_fence(block, byte, CHUNK, "the copy engine overwrites what a thread wrote, with no `fence_for_async` between", code);
  access_shared(block, byte, CHUNK, write, code);
  if (!write) require_fence(block, byte, CHUNK, "wgmma reads what a thread wrote, with no `fence_for_async` between", code);
  return block.dynamic_begin() + offset;
}

// No earlier region has this address. With many arrays, a search from the first would take most of the time.
int first_candidate(uintptr_t address) {
  const auto found = run.first_at_end.upper_bound(address);
  return found == run.first_at_end.end() ? run.region_count : found->second;
}

void access(const void* pointer, int size, bool write, void* code) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(pointer);
  const auto inside = [&](const char* begin, size_t bytes) {
    return address - reinterpret_cast<uintptr_t>(begin) < bytes && address - reinterpret_cast<uintptr_t>(begin) + size <= bytes;
  };
  if (inside(run.fiber->stack, STACK_BYTES)) {
    if (run.fiber->has_products) access_registers(pointer, size, write, code);
    return;
  }
  if (const ptrdiff_t shared = shared_byte(pointer, size); shared >= 0) return access_shared(*run.block, shared, size, write, code);
  const char* const byte = static_cast<const char*>(pointer);
  for (int r = first_candidate(address); r < run.region_count; ++r) {
    const Region& region = run.regions[r];
    if (!region.contains(address, size) || (write && region.role == Region::INPUT)) continue;
    if (kgen_trace.records && kgen_trace.count++ < kgen_trace.capacity) {
      kgen_trace.records[kgen_trace.count - 1] = {run.now.launch, r, int64_t(address), size, write};
    }
    if (run.fiber->is_early) fail("access while earlier kernels may still be running", code, r, address, write);
    if (region.role == Region::INPUT || region.role == Region::ZEROED) return;
    Stamp* const stamps = &run.writes[r][(address - region.begin) / region.item_size];
    for (int i = 0; i * region.item_size < size; ++i) {
      const char* const what = check_global(stamps[i], run.now, write, run.orderings, run.warp_orderings);
      if (what) fail(what, code, r, address, write);
    }
    return;
  }
  for (const Block& other : run.cluster) {
    if (write || !inside(other.saved.data(), other.saved.size())) continue;
    if (other.wait == Wait::DONE) fail("read of the shared memory of a block that has exited", code);
    if (other.shared[byte - other.saved.data()].written.thread < 0) fail("uninitialised read of another block's shared memory", code);
    return;
  }
  if (!write && library_base(pointer) == library_base(run.module)) return;  // The compiler's constants.
  fail("out-of-bounds access", code, nearest_region(address), address, write);
}

// Warps and barriers.

void together(Collective collective, void* argument, int line, void* code) {
  run.fiber->collective = collective, run.fiber->argument = argument;
  wait_for(Wait::WARP, line, code);
}

struct Shuffle {
  unsigned value;
  int lane;
  unsigned result;
};

void shuffle(void* const* lanes) {
  const auto of = [&](int lane) { return static_cast<Shuffle*>(lanes[lane % WARP]); };
  unsigned votes = 0;
  for (int i = 0; i < WARP; ++i) votes |= unsigned(of(i)->value != 0) << i;
  for (int i = 0; i < WARP; ++i) of(i)->result = of(i)->lane < 0 ? votes : of(of(i)->lane)->value;
}

// Every thread of a warpgroup must reach the line. Then `act(operand)` runs once for each warp.
template <void (*act)(int)>
void in_warpgroup(int operand, int line, void* code) {
  together([](void* const* lanes) {
    for (int lane = 0; lane < WARP; ++lane) agree_in_warpgroup({run.fiber->line, *static_cast<int*>(lanes[lane]), 0, false}, lane);
    act(*static_cast<int*>(lanes[0]));
  }, &operand, line, code);
}

void wgmma(void* const* lanes) {
  static Operands operands;
  const Product& product = *static_cast<Product*>(lanes[0]);
  for (int lane = 0; lane < WARP; ++lane) {
    const Product& own = *static_cast<Product*>(lanes[lane]);
    agree_in_warpgroup({run.fiber->line, own.descriptors[0], own.descriptors[1], own.add}, lane);
  }
  if (product.count % 4 || product.count > 128) fail("a wgmma must have a multiple of 8 columns, up to 256", run.fiber->code);
  for (int operand = product.registers != nullptr; operand < 2; ++operand) {
    if (!is_swizzled_tile(product.descriptors[operand])) fail("a wgmma's descriptor has no swizzle, or stray bits", run.fiber->code);
  }
  start_product(lanes);
  const auto chunk = [](uint32_t offset) {
    const char* const memory = dynamic_chunk(*run.block, offset, false, run.fiber->code);
    note_product_read(offset);
    return memory;
  };
  if (product.registers) read_words(operands, lanes, false);
  else read_described(operands.rows, run.now.thread / WARP % WARPGROUP * 16, 16, product, 0, chunk);
  read_described(operands.columns, 0, 2 * product.count, product, 1, chunk);
  accumulate(operands, lanes);
}

size_t barrier_byte(void* address, void* code) {
  const ptrdiff_t byte = shared_byte(address, 8);
  if (byte < 0 || reinterpret_cast<uintptr_t>(address) % 8) fail("a barrier is misaligned, or not in shared memory", code);
  return byte;
}

// Starting a barrier counts as a write of its first byte, and using it as a read.
PhaseBarrier& phase_barrier(Block& block, void* address, void* code) {
  const auto found = block.phase_barriers.find(barrier_byte(address, code));
  if (found == block.phase_barriers.end()) fail("use of a barrier that has not been started", code);
  if (block.wait == Wait::DONE) fail("use of a barrier of a block that has exited", code);
  access_shared(block, found->first, 1, false, code);
  return found->second;
}

void check_outputs_written() {
  for (int r = 0; r < run.region_count; ++r) {
    const auto written = std::count_if(run.writes[r].begin(), run.writes[r].end(), [](const Stamp& s) { return s.thread >= 0; });
    if (run.regions[r].role == Region::OUTPUT && written < run.regions[r].elements) {
      *run.fault = {"unwritten output", -1, 0, 0, 0, r, run.regions[r].elements - written, 1};
    }
  }
}

void run_launches(const Launch* launches, int launch_count, unsigned seed) {
  run.writes.assign(run.region_count, {});
  run.first_at_end.clear();
  for (int r = 0; r < run.region_count; ++r) {
    const Region& region = run.regions[r];
    const auto meets = [&](const Region& other) { return other.begin < region.end && region.begin < other.end; };
    const int first = std::find_if(run.regions, &region, meets) - run.regions;
    if (region.begin < region.end) run.first_at_end.emplace(region.end, first);
    if (region.role != Region::INPUT) run.writes[r].resize((region.end - region.begin) / region.item_size);
  }
  static std::vector<uint32_t> order;  // Static, since a fault jumps out past any destructor.
  std::minstd_rand random(seed + 1);
  run.backwards = seed % 2;
  for (int i = 0; i < launch_count; ++i) {
    const Launch& launch = *(run.launch = &launches[i]);
    while (int64_t(run.fibers.size()) < launch.threads * launch.cluster) add_fiber();
    run.now.launch = i;
    run.cluster.resize(launch.cluster);
    run.orderings.assign(launch.blocks, {});
    run.warp_orderings = {};
    order.resize(launch.blocks / launch.cluster);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    for (const uint32_t cluster : order) {
      work = {};
      run_cluster(cluster * launch.cluster);
      require_all_done();
    }
  }
  check_outputs_written();
}

}  // namespace

extern "C" {

// Leaves `fault` as zeros if all went well. The seed picks the order of blocks and of threads.
void kgen_run(const Module* module, const Launch* launches, int launch_count, const Region* regions,
              int region_count, unsigned seed, Fault* fault) {
  run.module = module, run.regions = regions, run.region_count = region_count, run.fault = fault;
  // A thread's first exception allocates, which is too late once memory has run out.
  [[maybe_unused]] const volatile int exceptions = std::uncaught_exceptions();
  try {
    if (!_setjmp(run.abort)) run_launches(launches, launch_count, seed);
  } catch (const std::bad_alloc&) {
    fault->lacks_memory = true;
  }
  if (fault->lacks_memory) remove_fibers();
  run.writes.clear();
}

#define CALLER __builtin_return_address(0)

Index kgen_thread_index() { return {unsigned(run.now.thread)}; }
Index kgen_block_index() { return {run.now.block}; }
void kgen_block_barrier(int line) { wait_for(Wait::BLOCK, line, CALLER); }
void kgen_cluster_barrier(int line) { wait_for(Wait::CLUSTER, line, CALLER); }

unsigned kgen_shuffle(unsigned value, int lane, int line) {
  Shuffle own{value, lane};
  together(shuffle, &own, line, CALLER);
  return own.result;
}

void kgen_warp_barrier(int line) {
  together([](void* const*) { synchronise(cluster_warp(), 1); }, nullptr, line, CALLER);
  run.now.warp_barriers = ++run.fiber->warp_barriers;
}
void kgen_load_matrices(MatrixLoad* load, int line) { together(load_matrices, load, line, CALLER); }
void kgen_mma(Product* product, int line) { together(mma, product, line, CALLER); }
void kgen_double_mma(DoubleProduct* product, int line) { together(double_mma, product, line, CALLER); }
void kgen_wgmma(Product* product, int line) { together(wgmma, product, line, CALLER); }
void kgen_begin_products(int line) { in_warpgroup<begin_products>(0, line, CALLER); }
void kgen_commit_products(int line) { in_warpgroup<commit_products>(0, line, CALLER); }
void kgen_await_products(int pending, int line) { in_warpgroup<await_products>(pending, line, CALLER); }
void kgen_move_registers(int count, int line) { in_warpgroup<move_registers>(count, line, CALLER); }
void kgen_settle(void* sums, long bytes) {
  if (run.fiber->has_products) settle(sums, bytes);
}

void* kgen_dynamic_shared(long bytes) {
  if (bytes > run.launch->shared_bytes) fail("the launch has too little shared memory", CALLER);
  return run.block->dynamic_begin();
}

void kgen_copy_async(void* shared, const void* memory, int size, bool present) {
  const ptrdiff_t byte = shared_byte(shared, size);
  if (byte < 0) fail("out-of-bounds access to shared memory", CALLER);
  if ((reinterpret_cast<uintptr_t>(shared) | reinterpret_cast<uintptr_t>(memory) * present) % size) fail("misaligned access", CALLER);
  if (present) access(memory, size, false, CALLER);
  access_shared(*run.block, byte, size, true, CALLER);
  present ? std::memcpy(shared, memory, size) : std::memset(shared, 0, size);
  start_copy(byte, size, CALLER);
}
void kgen_commit_copies() { ++thread_work().copy_groups; }
void kgen_await_copies(int pending) { await_copies(pending); }
void kgen_fence_for_async() { run.clocks[cluster_warp()].fence(cluster_warp(), ++run.time); }

void kgen_start_barrier(void* barrier, int arrivals) {
  if (arrivals < 1 || arrivals > MOST_COUNTED) fail("a barrier cannot count that many arrivals", CALLER);
  const size_t byte = barrier_byte(barrier, CALLER);
  access_shared(*run.block, byte, 8, true, CALLER);
  run.block->phase_barriers[byte] = {new_agent(), arrivals, arrivals};
}

void kgen_arrive(void* barrier, int rank, int bytes) {
  if (rank >= run.launch->cluster) fail("out-of-bounds rank in a cluster", CALLER);
  if (bytes < 0 || bytes > MOST_COUNTED) fail("a barrier cannot count that many bytes", CALLER);
  count_at(phase_barrier(rank < 0 ? *run.block : run.cluster[rank], barrier, CALLER), 1, bytes, CALLER);
}

void kgen_arrive_after_copies(void* barrier) { announce_copies(phase_barrier(*run.block, barrier, CALLER), CALLER); }

void kgen_await_phase(void* address, unsigned parity) {
  PhaseBarrier& barrier = phase_barrier(*run.block, address, CALLER);
  if (parity > 1) fail("the parity of a phase is neither 0 nor 1", CALLER);
  run.fiber->barrier = &barrier, run.fiber->parity = parity;
  if (barrier.phase == parity) wait_for(Wait::PHASE, 0, CALLER);
  run.clocks[cluster_warp()].catch_up(barrier.released);
  barrier.waits[cluster_warp()] = {cluster_thread(), run.time, CALLER};
}

void kgen_copy_box(void* shared, const void* description, void* address, const int* corner, int blocks) {
  const BoxedArray& array = *static_cast<const BoxedArray*>(description);
  void* const code = CALLER;
  const uint32_t start = static_cast<char*>(shared) - run.block->dynamic_begin();
  if (!array.is_corner(corner)) fail("copy of windows from a place where none starts", code);
  if (start % 128) fail("misaligned access: a box must go to a multiple of 128 bytes", code);
  if (corner[0] * array.strides[0] % CHUNK) fail("misaligned access: a box must start a multiple of 16 bytes along its lines", code);
  for (Block& block : run.cluster) {
    if (blocks == 1 && &block != run.block) continue;
    PhaseBarrier& barrier = phase_barrier(block, address, code);
    require_fence(block, barrier_byte(address, code), 1, "the copy engine uses a barrier with no `fence_for_async` since its start", code);
    array.each_chunk(start, corner, [&](uint32_t offset, const char* source, int present) {
      if (present && &block == run.block) access(source, present, false, code);
      std::memcpy(std::memset(dynamic_chunk(block, offset, true, code), 0, CHUNK), source, present);
      deliver(block, block.saved.size() + offset, CHUNK, {Touch::COPY_ENGINE, uint16_t(barrier.agent), run.time}, code);
    });
    count_at(barrier, 0, -array.bytes(), code);
  }
}

void kgen_await_earlier_kernels() { run.fiber->is_early = false; }

void kgen_fence() {
  Ordering& ordering = run.orderings[run.now.block];
  ordering.fenced = run.now;
  ordering.acquired = ordering.has_atomic;
  run.warp_orderings.fence(run.now);
}

// Blocks run one after another, so what is not there yet never will be.
void kgen_wait_for_memory() { fail("deadlock: waiting for a block that has not started", CALLER); }

void kgen_atomic(void* address, int size) {
  access(address, size, false, CALLER);  // Atomics do not race each other, so each counts as a read.
  Ordering& ordering = run.orderings[run.now.block];
  if (ordering.fenced.thread == run.now.thread) ordering.released = ordering.fenced;
  ordering.has_atomic = true;
  run.warp_orderings.atomic(run.now);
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
