"""Every hardware limit and threshold that the planner goes by, as one value."""

from dataclasses import dataclass
from typing import Literal

# Who multiplies: each lane by itself, a warp with mma.sync, or a warpgroup with wgmma.
Engine = Literal["lanes", "warps", "warpgroups"]
# On every GPU: the widest load, the least that memory moves, and a line of the cache.
PACK_BYTES, SECTOR_BYTES, LINE_BYTES = 16, 32, 128
# Those of a multiprocessor.
REGISTERS = 2**16
# The shared memory that the driver takes for each block.
RESERVED_BYTES = 1024
# Tensor cores keep few bits of a sum of float8 products, so it is moved to float32 after this many terms.
FLOAT8_TERMS = 128
# They take no fewer terms at once, so a scale must stay the same for this many.
SCALED_RUN = 16


@dataclass(frozen=True)
class Target:
    """The defaults describe an H100."""

    arch: int = 90
    multiprocessors: int = 132
    threads_per_multiprocessor: int = 2048
    # The most that a kernel can declare statically.
    shared_bytes: int = 48 * 1024
    # The most that a launch can ask for.
    block_shared_bytes: int = 227 * 1024
    # Lanes take whatever product the others cannot, even if they are not listed.
    engines: tuple[Engine, ...] = ("lanes", "warps", "warpgroups")
    # Tensor cores take float64, and are so far ahead of the lanes that splitting a float32 pays.
    fast_tensor_cores: bool = True
    # They take float8 as it is.
    float8_cores: bool = True
    # Lanes work in float64 at half the rate of float32, and not at a small fraction of it.
    fast_float64: bool = True
    # One instruction takes the minima or maxima of both halves of two words.
    pairs_bytes: bool = True
    # A kernel can be launched before the one ahead of it in the stream has ended.
    starts_early: bool = True
    most_threads: int = 1024
    max_blocks: int = 2**31 - 1
    max_cluster: int = 8
    # Positions below this are 32-bit. The margin lets a loop's counter step past its end.
    index_limit: int = 2**31 - 2**27

    # In one multiprocessor's cycle: bytes of memory, instructions, and multiply-adds on tensor cores.
    memory_rate: float = 12.5
    lane_rate: float = 128
    tensor_rate: float = 1600
    # What one more kernel costs, in cycles.
    launch_cycles: float = 6000
    # A forward pass keeps a value if that saves its backward pass this many.
    kept_cycles: float = 3000
    # One thread may run a reduction this long by itself, even over operands that are not cached.
    serial_points: int = 32
    # A reduction may be repeated for this many results, so that it shares its loop with their own.
    repeated_points: int = 4
    # With this many rows, a reduction across them shares the pass that goes along them.
    crossed_rows: int = 256
    # A value whose copies under `.at` would take more instructions than this is stored.
    inlined_instructions: int = 512
    # A slab takes these bytes, or as many as the largest argument. A temporary that is more than this many
    # times as large is taken in slabs, of which there are at most so many.
    slab_bytes: int = 2**28
    slab_growth: float = 2
    most_slabs: int = 64

    # False sends every nest to the plain skeleton.
    tuned: bool = True
    # Below this many points the launch is the cost, so one kernel serves every layout.
    small_points: int = 2**18
    threads: int = 256
    # A loop this short can be unrolled into each thread, so that packs run across it.
    short_loop: int = 8
    # Parts that are stacked or concatenated in shorter runs than this are stored together.
    piece_bytes: int = 32
    # What is moved in vain where one kernel's piece of a line meets another's.
    seam_bytes: int = 256
    # The most points of a window or an inner reduction that are unrolled.
    unrolled_points: int = 64
    # The most registers that a thread's loads may fill at once.
    pack_registers: int = 80
    # The most loads of a pack at coordinates that are floats, and the most if a row of them can slant.
    sampled_loads: int = 64
    slanted_loads: int = 16
    # What a thread asks for before it waits. Memory is busy at about 32 KB a multiprocessor.
    map_bytes: int = 16
    reduce_bytes: int = 64
    # A block, rather than a warp, takes a row of at least this many batches of loads.
    block_batches: int = 4
    # How wide a piece of each row a block reads, when its lanes run across the rows.
    across_bytes: int = 512
    # A row that is needed again stays in registers, usually with this many elements in each thread.
    held_elements: int = 32
    held_registers: int = 32
    held_threads: int = 512
    # The most that a held row and what only its stores read may fill together.
    batched_registers: int = 48
    # How far ahead a block that waits for others prefetches. Much more falls out of the cache before its use.
    tile_prefetch_bytes: int = 4 * 2**20
    # What a held row and its cross states usually fill, and the most that they may.
    crossing_registers: tuple[int, int] = (56, 96)
    # The stored copies of cross states may take this share of the bytes that are read.
    crossing_share: float = 1 / 2
    # A reduction with few results is split until it has this many blocks for each that can run.
    waves: float = 1
    # One whose last wave would be mostly empty is split into this many instead.
    short_waves: float = 4
    # Partial states may take this share of the bytes that are read.
    scratch_share: float = 1 / 128
    # A mask bounds a loop that is longer than this, and a ragged row this short is never cut into pieces.
    ragged_points: int = 24
    # With more ragged rows than this, each entry's own is searched for.
    owner_points: int = 128
    # The most steps of a ragged row that a thread takes at once. A row of more batches than this is long.
    ragged_unroll: int = 8
    ragged_batches: int = 4
    # A warp takes more short rows once there are this many waves of warps.
    ragged_waves: int = 4
    # The pieces of a long row that one warp combines.
    ragged_fan_in: int = 32
    # Ragged rows that pair their own operands with shared ones go in tiles if they are longer than this.
    ragged_product_depth: int = 32
    # A team skips what a mask leaves out of a row, if the row is this long.
    skipping_points: int = 256
    # The bytes of states that a thread of a scan holds, and the rows that are enough for a thread each.
    scan_bytes: int = 128
    serial_scans: int = 28_000
    # A scan across rows longer than this takes the largest blocks.
    tall_scans: int = 2**18
    prefetch_bytes: int = 8 * 2**20
    # A scan that is reduced at once keeps up to so many states for each row, and in each thread. They and
    # the rows along one axis must be so many together. A tile has up to so many steps.
    folded_states: int = 1024
    folded_each: int = 16
    folded_rows: int = 256
    folded_steps: int = 64
    # Its rows may be cut into parts, until a multiprocessor has this many threads. No part is longer than
    # this, since a thread rounds at every step.
    folded_threads: int = 512
    folded_chain: int = 2**15
    # A row that is scanned and then reduced stays in one kernel from this length, and up to this many
    # points for each thread of a cluster.
    reduced_scan_length: int = 24
    reduced_scan_points: int = 32
    # The bytes of keys that a thread sorts, and that a block does.
    sort_bytes: int = 128
    block_sort_bytes: int = 32 * 1024
    merge_bytes: int = 16 * 1024
    # A longer row may be sorted by digits of at most this many bits. A thread moves up to this many keys at a
    # time, a block this many bytes of them, and this many blocks share a multiprocessor.
    radix_bits: int = 9
    radix_keys: int = 16
    radix_bytes: int = 32 * 1024
    radix_blocks: int = 3
    # The blocks of a row add up their counts of digits in groups of this many.
    radix_group: int = 16
    # Each block counts the whole of a row of up to this many tiles, which takes less time than a launch.
    recounted_tiles: int = 4
    # A scatter sorts its entries if that is estimated to take less than this many times as long as otherwise.
    grouping_loss: float = 1
    # The bins whose starts one thread searches for at once.
    searched_bins: int = 4
    # A row longer than this gives its first few by selection, and not by sorting.
    select_length: int = 256
    select_unroll: int = 16
    # Blocks select from longer rows than this, with up to this many keys in a thread. They also take the
    # first 32 of up to this many elements in all, and fewer of fewer.
    block_select_length: int = 1024
    selected_keys: int = 16
    block_select_points: int = 2**25
    # Up to this length, and with enough rows, a few threads keep the first few in their registers instead.
    top_length: int = 8192
    bins: int = 4096
    # Each block of a put looks for later writes to its places itself, if a batch has at most this many,
    # and if all blocks together look at no more than this many.
    rival_entries: int = 8192
    rival_checks: int = 2**22
    tile_elements: int = 64 * 64
    # The shared memory of a tile whose rows are not aligned.
    skewed_tile_bytes: int = 36 * 1024
    # Windows are staged if they read each element this often. The most points of one, and of those the
    # most that do not slide, as a convolution's channels do not.
    window_reuse: float = 2.2
    window_points: int = 2048
    window_channels: int = 16
    # Under a reduction of whole rows, a window that reads each element more often than this is stored first.
    stored_window: int = 9
    # The largest window whose median is found by exchanges.
    exchanged_points: int = 49
    # The most stages in a row that share a kernel, and the shared memory of their smallest tiles.
    fused_stages: int = 8
    stencil_bytes: int = 48 * 1024
    # The most results in a block's tile.
    stencil_points: int = 2**16
    # A thread's patch of a stage takes at most these instructions and registers.
    patch_instructions: int = 3200
    patch_registers: int = 64
    # What a trip through shared memory costs an element, in instructions.
    staging_cost: float = 4
    # A larger window is the loop around a patch's points, and an even larger one is not wholly unrolled.
    narrow_window: int = 8
    unrolled_window: int = 256
    # A product is tiled if each of its matrices has this many results, and each sum this many terms.
    product_results: int = 128
    product_depth: int = 8
    # One that cannot be tiled where it stands is stored first, if it is deep or its sides are this long,
    # and if it takes no more than these bytes.
    product_side: int = 16
    stored_product_bytes: int = 2**32
    # Products share a kernel with each other, or with the folds of their rows, unless that is estimated
    # to take this many times as long, or this many where they have no factor in common. Blocks that share
    # rows may leave these bytes of states.
    fused_product_loss: float = 1.15
    unrelated_product_loss: float = 1
    partial_state_bytes: int = 2**24
    # Factors that are float8 or have scales are multiplied narrow, with their sums promoted, if that is
    # estimated to take less than this many times as long as widening them.
    promoting_loss: float = 1
    # A computed factor, or its parts, are stored first if this many rows or columns use each element, and
    # if that is estimated to be this many times as fast.
    stored_parts_reuse: int = 256
    stored_parts_gain: float = 1.05
    # The array under a factor's windows is repacked if each of its elements is in this many terms, and if
    # that is estimated to be this many times as fast. Threads gather windows more slowly than is estimated.
    repacked_reuse: int = 32
    repacking_gain: float = 0.85
    # Narrow groups that lie side by side are one wide product, if that is estimated to take less than this
    # many times as long.
    joined_groups_loss: float = 1
    # A transposed convolution with strides up to this is one product, whose columns are all its residues'.
    shifted_residues: int = 16
    # A mask on the outer loops of a depth cuts it into sections, if those have this many terms.
    long_section: int = 256
    # With up to this many sections, tiles can start where each one's rows do.
    grouped_sections: int = 512
    # The most steps that loading warps can be ahead.
    ring_stages: int = 6
    # The copy engine gathers windows if their channels come in runs of this many bytes.
    window_bytes: int = 64
    # Windows slide over a tile in shared memory if that has at most this many channels, and if that is
    # estimated to take less than this many times as long as gathering them.
    staged_channels: int = 256
    sliding_loss: float = 1
    # Multiply-adds in a cycle of such a kernel and of a stencil, and its cycles for each place beside those.
    sliding_rate: float = 700
    stencil_rate: float = 50
    sliding_cycles: float = 1.6
    # Packed weights are decoded in registers if that is estimated to take less than this many times as long
    # as otherwise. Up to this many rows can do without wgmma, with these bytes in flight on a multiprocessor.
    decoding_loss: float = 1
    streamed_rows: int = 256
    streamed_bytes: int = 32 * 1024
    # A plan may rely on 16 bits holding the floats of a list param, unless others may take their place.
    fixed_lists: bool = True
    # Blocks share the depth of such a tile if that is estimated to be this many times as fast.
    shared_depth_gain: float = 1
    # Results wait in registers if a tile has this many, and the tiles make more than this many waves.
    held_results: int = 128 * 128
    held_waves: int = 1
    # Where they cannot, two warpgroups take halves of a tile in turn, if it has this many sums and at most
    # this many steps.
    alternating_results: int = 128 * 256
    alternating_steps: int = 16
    # What the L2 cache keeps for every multiprocessor. Each of its two halves has its own copies.
    cached_bytes: int = 25 * 2**20
    # Blocks share their copies if they have this many steps to make up for waiting for each other.
    clustered_steps: int = 16
    # With this many rows of tiles, an odd one out may have an idle partner.
    clustered_rows: int = 64
    # A product feeds the next in one kernel, even a slower one, rather than store more than these bytes.
    stored_scores_bytes: int = 2**30
    # The most rows and columns of such a kernel's tile. With up to this many rows, it does without wgmma.
    sweep_rows: int = 128
    sweep_columns: int = 128
    sweep_warp_rows: int = 32
    # Where blocks share a row, each takes at least this many steps.
    sweep_steps: int = 4
    # The most neighbouring results that a lane of a warpgroup collects for one store.
    sweep_run: int = 8
    # A mask that gives no bounds is first tried on each step, if the call has this many pairs of a row and a
    # column, and this many for each of the mask's own.
    marked_pairs: int = 2**24
    marked_reuse: int = 4

    # Any other function of a row and a column is tiled if it has this many of each, and if that is
    # estimated to take less than this many times as long as another way.
    pair_side: int = 8
    pair_loss: float = 1
    # A map stores a matrix of pairs if each reads no more elements than this along its depth.
    mapped_operands: int = 6
    # The most registers that a thread's pairs take, and the most terms or plain columns staged at a step.
    pair_registers: int = 224
    staged_terms: int = 32
    staged_columns: int = 512
    # What a second kernel costs that combines the parts of a reduction.
    combining_cycles: int = 6000

    # A scatter's blocks have cells of their own if those fit in these bytes, in at most so many slices.
    # A block serves one table if that has this many entries, and with this many it is as large as can be.
    tally_bytes: int = 192 * 1024
    tally_slices: int = 4
    owned_entries: int = 256
    heavy_entries: int = 2**15
    # Otherwise it keeps this many of the cells that recur, and takes at most this many entries.
    hot_cells: int = 1024
    hot_entries: int = 2**15
    # The most entries that a thread takes at once, and the registers that their loads may fill.
    tally_points: int = 64
    tally_registers: int = 24
    # Entries go to cells if that is estimated to take less than this many times as long as another way.
    tally_loss: float = 1

    # These apply to the CPU, which gets plain loops: the vector lanes along and across rows, the steps of
    # a batch, and the points that are worth waking threads for.
    is_cpu: bool = False
    lanes_along: int = 64
    lanes_across: int = 1024
    batch_steps: int = 64
    threaded_points: int = 2**19
    # Where memory runs along two loops: the side of a map's tiles, and the rows that a fold takes at once.
    turned_side: int = 64
    lanes_crossing: int = 16
    # The tiles of a thread's stages stay in its own cache if they take no more than this.
    cached_tile_bytes: int = 2**18
    # The most rows, columns and outputs of a sweep's tile, and the most bytes of a thread's stack for it.
    cached_sweep_rows: int = 192
    cached_sweep_columns: int = 128
    cached_sweep_outputs: int = 1024
    cached_sweep_bytes: int = 2**20
    # The most bytes of a row's terms in its first products.
    cached_sweep_depth: int = 2**13
    # Floats that need only a fill, and very short lines, are read in place below this many taps.
    masked_taps: int = 9
    # A scatter asks ahead for cells that take more than this. Below it, that costs more than it saves.
    prefetched_cell_bytes: int = 2**23

    @property
    def resident_threads(self) -> int:
        return self.multiprocessors * self.threads_per_multiprocessor

    def tally_slots(self, cell_bytes: int) -> int:
        """The most cells that a block has of its own, a power of two."""
        return 1 << max(self.tally_bytes // cell_bytes, 1).bit_length() - 1


CPU = Target(
    is_cpu=True,
    starts_early=False,
    index_limit=0,
    small_points=2**14,
    unrolled_points=16,
    window_points=2**13,
    window_channels=2**10,
    stencil_bytes=2**19,
    unrolled_window=50,
    folded_rows=8,
    memory_rate=0.25,
    lane_rate=0.5,
    tensor_rate=0.5,
)

# Each architecture's largest GPU: its multiprocessors, and the threads that each holds.
GPUS = {
    70: (80, 2048),
    72: (8, 2048),
    75: (72, 1024),
    80: (108, 2048),
    86: (84, 1536),
    87: (16, 1536),
    89: (142, 1536),
    90: (132, 2048),
    100: (148, 2048),
    103: (160, 2048),
    110: (20, 1536),
    120: (170, 1536),
    121: (48, 1536),
}


def target_for(arch: int, multiprocessors: int, threads_per_multiprocessor: int) -> Target:
    # Hopper and the data-centre Blackwells schedule clusters of eight.
    cluster = 8 if arch // 10 in (9, 10) else 1
    data_centre = arch in (80, 90) or arch // 10 == 10
    kilobytes = 48 if arch < 80 else 163 if arch in (80, 87) else 227 if data_centre or arch == 110 else 99
    return Target(
        arch,
        multiprocessors,
        threads_per_multiprocessor,
        block_shared_bytes=kilobytes * 1024,
        tally_bytes=min(kilobytes * 1024, Target.tally_bytes),
        engines=Target.engines[: 1 + (arch >= 80) + (arch == 90)],
        fast_tensor_cores=data_centre,
        float8_cores=arch >= 89,
        fast_float64=arch in (80, 90, 100),
        pairs_bytes=arch >= 90,
        starts_early=arch >= 90,
        max_cluster=cluster,
    )
