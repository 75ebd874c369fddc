"""The emulator names each missing or misplaced wait, whatever the order in which its threads run."""

from dataclasses import replace

import numpy as np
import pytest

import kgen
from kgen.tile.operands import TensorMap
from tests.helpers import whole_numbers
from tests.test_primitives import emulated, source_of

# y = (q @ k.T) @ v, in steps of 16 keys. The copy engine brings k, and threads copy q and v.
KERNEL = """
extern "C" __global__ void kernel(const int* planted, const float16* q, const float16* k, const float16* v,
                                  float* y, const __grid_constant__ TensorMap k_map) {
  struct Shared {
    SwizzledTile<float16, 64, 16, true> q[2];
    SwizzledTile<float16, 16, 16, true> k[2];
    SwizzledTile<float16, 16, 16, false> v[2];
    Barrier keys[2], values[2], emptied[2], unused;
  };
  Shared& shared = dynamic_shared<Shared>();
  const int bug = *planted, warp = threadIdx.x / 32, lane = threadIdx.x % 32, own = threadIdx.x % 128;
  if (warp == 8 && lane < 2) {
    start_barrier(shared.keys[lane], 1);
    start_barrier(shared.values[lane], 32);
    start_barrier(shared.emptied[lane], bug == TOO_FEW_ARRIVALS ? 4 : 8);
    if (lane == 0) start_barrier(shared.unused, 1);
    if (bug != BARRIERS_NOT_FENCED) fence_for_async();
  }
  if (warp < 8) {
    copy_async<16>(shared.q[warp / 4].at(own / 2, own % 2 * 8), q + threadIdx.x * 8, true);
    if (bug != COPIES_NOT_COMMITTED) commit_copies();
    if (bug == OWN_COPY_READ) y[threadIdx.x] = to_float(*shared.q[warp / 4].at(own / 2, own % 2 * 8));
    if (bug == FENCE_BEFORE_WAIT) fence_for_async();
    bug == ONE_COPY_TOO_FEW ? await_copies<1>() : await_copies<0>();
    if (bug != FENCE_BEFORE_WAIT) fence_for_async();
  }
  if (bug == BARRIER_USED_EARLY && threadIdx.x == 0) arrive(shared.unused);
  __syncthreads();
  Ring<2> ring;
  if (warp >= 8) {
    give_up_registers<40>();
    if (warp > 8) return;
    for (int step = 0; step < 5; ++step, ring.advance()) {
      await_phase(shared.emptied[ring.slot], ring.lap ^ 1);
      if (lane == 0) {
        arrive_expecting(shared.keys[ring.slot], 512);
        const int x = bug == BOX_OFF_ITS_LINE;
        copy_box<1>(shared.k[ring.slot].at(0, 0), k_map, shared.keys[ring.slot], x, step * 16);
      }
      copy_async<16>(shared.v[ring.slot].at(lane % 2 * 8, lane / 2), v + step * 256 + lane * 8, true);
      arrive_after_copies(shared.values[ring.slot]);
    }
    if (bug == LAST_COPY_LEFT || bug == LAST_BOX_LEFT) await_phase(shared.emptied[ring.slot], ring.lap ^ 1);
    if (bug == LAST_COPY_LEFT) copy_async<16>(shared.v[1].at(lane % 2 * 8, lane / 2), v, true);
    if (bug == LAST_BOX_LEFT && lane == 0) copy_box<1>(shared.k[1].at(0, 0), k_map, shared.keys[1], 0, 0);
    return;
  }
  bug == TOO_MANY_REGISTERS ? take_registers<240>() : take_registers<232>();
  float scores[8], sums[8] = {};
  uint32 words[4];
  const auto release = [&] {
    if (lane == 0) arrive(shared.emptied[ring.slot]);
  };
  for (int step = 0; step < 5; ++step, ring.advance()) {
    if (bug != KEYS_NOT_AWAITED) await_phase(shared.keys[ring.slot], ring.lap);
    if (bug != NO_FIRST_BEGIN) begin_products();
    const int slot = bug == WARP_WITH_OWN_TILE && warp == 1 ? ring.slot ^ 1 : ring.slot;
    const uint64 rows = descriptor(shared.q[warp / 4], 0, 0), keys = descriptor(shared.k[slot], 0, 0);
    wgmma<float16, float16, true, true>(scores, rows, bug == STRAY_BIT ? keys | 1 << 14 : keys, false);
    if (bug != PRODUCTS_NOT_COMMITTED) commit_products();
    if (bug == STORE_OVER_A_TILE) *shared.q[warp / 4].at(own / 2, own % 2 * 8) = float16{};
    bug == ONE_PRODUCT_TOO_FEW ? await_products<1>() : await_products<0>();
    if (bug != NOT_SETTLED) settle(scores);
    if (bug == BEGIN_TOO_SOON) begin_products();
    for (int i = 0; i < 4; ++i) words[i] = float16::pair(scores[2 * i], scores[2 * i + 1]);
    if (bug != VALUES_NOT_AWAITED) await_phase(shared.values[ring.slot], ring.lap);
    if (bug != VALUES_NOT_FENCED) fence_for_async();
    if (bug != BEGIN_TOO_SOON) begin_products();
    if (bug == SUMS_SCALED_LATE) sums[3] *= 2;
    wgmma_from_registers<float16, false>(sums, words, descriptor(shared.v[ring.slot], 0, 0), true);
    commit_products();
    if (bug == SUMS_CLEARED_IN_FLIGHT) sums[7] = 0;
    if (bug == WORDS_CHANGED_IN_FLIGHT) words[2] = 0;
    if (bug == RELEASED_EARLY || bug == ONE_WARP_RELEASES_EARLY && warp == 2) release();
    await_products<0>();
    settle(sums);
    if (bug != RELEASED_EARLY && (bug != ONE_WARP_RELEASES_EARLY || warp != 2)) release();
  }
  for (int i = 0; i < 8; ++i) {
    y[(warp * 16 + lane / 4 + i / 2 % 2 * 8) * 16 + i / 4 * 8 + lane % 4 * 2 + i % 2] = sums[i];
  }
  if (bug == LAST_PRODUCT_LEFT || bug == THREE_WARPS && warp != 2) begin_products();
  if (bug == LAST_PRODUCT_LEFT) {
    wgmma_from_registers<float16, false>(sums, words, descriptor(shared.v[0], 0, 0), true);
  }
  if (bug == ARRIVAL_IN_EITHER_PHASE && warp < 2 && lane == 0) arrive(shared.unused);
  if (bug == WAIT_THAT_MAY_BE_LAPPED && warp % 7 == 0 && lane == 0) {
    warp == 0 ? await_phase(shared.unused, 1) : arrive(shared.unused);
  }
}
"""
FAULTS = {
    "TOO_FEW_ARRIVALS": "race",
    "BARRIERS_NOT_FENCED": "the copy engine uses a barrier with no `fence_for_async`",
    "BARRIER_USED_EARLY": "a barrier that has not been started|another thread wrote here",
    "COPIES_NOT_COMMITTED": "a `copy_async` may still be writing",
    "OWN_COPY_READ": "a `copy_async` may still be writing",
    "ONE_COPY_TOO_FEW": "a `copy_async` may still be writing",
    "VALUES_NOT_AWAITED": "a `copy_async` may still be writing",
    "KEYS_NOT_AWAITED": "the copy engine may still be writing|uninitialised read",
    "FENCE_BEFORE_WAIT": "wgmma reads what a thread wrote, with no `fence_for_async`",
    "VALUES_NOT_FENCED": "wgmma reads what a thread wrote, with no `fence_for_async`",
    "BOX_OFF_ITS_LINE": "a box must start a multiple of 16 bytes",
    "LAST_COPY_LEFT": "ends with a copy in flight",
    "LAST_BOX_LEFT": "ends with a copy in flight",
    "LAST_PRODUCT_LEFT": "ends with a wgmma in flight",
    "TOO_MANY_REGISTERS": "take more registers than they give up",
    "NO_FIRST_BEGIN": "wgmma with no `begin_products`",
    "BEGIN_TOO_SOON": "wgmma with no `begin_products`",
    "SUMS_SCALED_LATE": "wgmma with no `begin_products`",
    "WARP_WITH_OWN_TILE": "divergent warpgroup: its threads differ",
    "THREE_WARPS": "divergent warpgroup: not all four",
    "STRAY_BIT": "descriptor has no swizzle, or stray bits",
    "PRODUCTS_NOT_COMMITTED": "the sums of a wgmma that has not been awaited",
    "ONE_PRODUCT_TOO_FEW": "the sums of a wgmma that has not been awaited",
    "SUMS_CLEARED_IN_FLIGHT": "the sums of a wgmma that has not been awaited",
    "WORDS_CHANGED_IN_FLIGHT": "the A registers of a wgmma that has not been awaited",
    "NOT_SETTLED": "with no `settle` since its wait",
    "STORE_OVER_A_TILE": "a wgmma may still be reading",
    "RELEASED_EARLY": "a wgmma may still be reading",
    "ONE_WARP_RELEASES_EARLY": "a wgmma may still be reading",
    "ARRIVAL_IN_EITHER_PHASE": "this may count towards the phase before",
    "WAIT_THAT_MAY_BE_LAPPED": "the next phase may end before this wait begins|deadlock",
}
SOURCE = source_of(f"enum {{ NONE, {', '.join(FAULTS)} }};{KERNEL}")
K_MAP = TensorMap("k", 0, (2, 32, 2560, 2560), (16, 80, 1, 1), (16, 16))
Q, K, V = whole_numbers("float16", 128, 16), *whole_numbers("float16", 2, 80, 16)


def run(bug, seed=0, k_map=K_MAP):
    planted = np.int32([["NONE", *FAULTS].index(bug)])
    return emulated(SOURCE, (128, 16), 384, (k_map,), seed, planted=planted, q=Q, k=K, v=V)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_kernel_with_every_wait_in_place_is_right(seed):
    np.testing.assert_array_equal(run("NONE", seed), Q.astype(float) @ K.T @ V)


@pytest.mark.parametrize("bug", FAULTS)
def test_a_planted_bug_is_named_with_its_line(bug):
    for seed in (0, 1):
        with pytest.raises(kgen.KernelFault, match=rf"({FAULTS[bug]}).* in thread \d+ .*\n  line \d+: \S"):
            run(bug, seed)


@pytest.mark.parametrize(
    "change",
    [{"box": (16, 264)}, {"box": (24, 16)}, {"offset": 8}, {"strides": (2, 40, 2560, 2560)}],
    ids=str,
)
def test_a_tensor_map_that_the_driver_would_refuse_is_a_fault(change):
    with pytest.raises(kgen.KernelFault, match="the driver would refuse"):
        run("NONE", k_map=replace(K_MAP, **change))
