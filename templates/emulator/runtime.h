// What an emulated kernel asks of the emulator.
#pragma once

namespace kgen {

struct Index {
  unsigned x;
};

struct Module {
  char* shared_begin;
  char* shared_end;
};

extern "C" {
__attribute__((const)) Index kgen_thread_index();
__attribute__((const)) Index kgen_block_index();
void kgen_block_barrier(int line);
void kgen_cluster_barrier(int line);
// With a lane of -1, a bit for each lane whose value is not zero.
unsigned kgen_shuffle(unsigned value, int lane, int line);
void kgen_fence();
void kgen_wait_for_memory();
void kgen_atomic(void* address, int size);
const void* kgen_in_cluster_block(const void* shared, int rank);
}

}  // namespace kgen
