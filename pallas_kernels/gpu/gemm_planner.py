"""Picks the tiles of a launch of products, for either way in which `gemm_launch` runs one."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device, Unsupported
from pallas_kernels.common.operands import SCALE_BLOCK
from pallas_kernels.gpu.gemm_tiling import MOST_SPLITS, TALLEST_BLOCK, Gemm, GemmTiling
from pallas_kernels.gpu.limits import MOST_CONSUMERS, WGMMA_MOST_COLUMNS, WGMMA_ROWS, enough_blocks

# Less of the weights than this is not worth a block of its own.
_FEWEST_BYTES = 16 * 1024
# Narrower tiles would read more of the tokens than of the weights, so the inputs are split first.
_NARROWEST_UNSPLIT = 64
# With fewer stages, a copy has under one step of the tensor cores' time in which to arrive.
_GOOD_STAGES = 3
_MOST_STAGES = 6
# What an SM does in a cycle: 8-bit multiply-adds, and bytes from L2 while all SMs read (estimated).
_PRODUCTS_A_CYCLE, _L2_BYTES_A_CYCLE = 4096, 28


def side_by_side(
    gemms: Sequence[Gemm], tokens: int, device: Device, *, may_split: bool = False
) -> list[list[GemmTiling]]:
    """Plans for products that share a launch, the best first. A plan has a tiling for each."""
    narrowest = max(gemm.narrowest_tile for gemm in gemms)
    limits = range(WGMMA_MOST_COLUMNS, narrowest - 1, -narrowest)
    choices = [[_widest_tile(gemm, most) for gemm in gemms] for most in limits]
    alone = _alone(gemms, choices, tokens, device, may_split)
    return _best_first(gemms, alone, specialised(gemms, choices, tokens, device), tokens, device)


def by_head(gemms: Mapping[int, Gemm], tokens: int, heads: int, device: Device) -> list[GemmTiling]:
    """Plans for an up projection, the best first.

    Where `block_n` is less than a head, a cluster of blocks shares it. That happens when its sums
    outgrow the registers, or to give enough blocks. `gemms` has each size that one may have.
    """
    width, slab = gemms[1].projection.fan_out // heads, gemms[1].slab
    clusters = [
        size
        for size, gemm in gemms.items()
        if width % size == 0 and _fit([gemm], slab, [width // size])
    ]
    if not clusters:
        raise Unsupported(f"the head width, {width}, cannot be cut into tiles")
    tiles = heads * pl.cdiv(tokens, slab)
    for cluster in clusters:
        gemm, block_n = gemms[cluster], width // cluster
        if _has_enough(gemm, tiles * cluster, block_n, device, shares=gemm.epilogue.shares_launch):
            break
    is_prefill = tokens > WGMMA_ROWS and tiles >= 4 * device.cores
    is_tall = is_prefill and gemm.fits_registers(TALLEST_BLOCK, block_n)
    tile = GemmTiling(TALLEST_BLOCK if is_tall else slab, block_n, 0, 0)
    shares_sm = gemm.epilogue.shares_launch or tiles * cluster > device.cores
    alone = fill_pipeline(gemm, tile, device, shares_sm=shares_sm)

    widest = gemms[clusters[0]]
    in_pairs = specialised([widest], [[width // clusters[0]]], tokens, device)
    return [tiling for (tiling,) in _best_first([widest], [alone], in_pairs, tokens, device)]


def _best_first(
    gemms: Sequence[Gemm],
    alone: list[GemmTiling],
    in_pairs: list[GemmTiling] | None,
    tokens: int,
    device: Device,
) -> list[list[GemmTiling]]:
    """Two consumers need tokens for both, and win where they have tasks for enough SMs."""
    if in_pairs is None or tokens <= WGMMA_ROWS:
        return [alone]
    tasks = sum(_count_tasks(*pair, tokens) for pair in zip(gemms, in_pairs, strict=True))
    return [in_pairs, alone] if tasks >= enough_blocks(device) else [alone, in_pairs]


def _alone(
    gemms: Sequence[Gemm],
    choices: Sequence[Sequence[int]],
    tokens: int,
    device: Device,
    may_split: bool,
) -> list[GemmTiling]:
    """For one consumer: the largest tiles that still give the launch enough blocks."""
    widths = [gemm.projection.fan_out for gemm in gemms]
    options = [(gemms[0].slab, block_ns) for block_ns in choices]
    if tokens > WGMMA_ROWS:
        tall = next(ns for ns in choices if _fit(gemms, TALLEST_BLOCK, ns, most=128))
        options.insert(0, (TALLEST_BLOCK, tall))
    for block_m, block_ns in options:
        if not _fit(gemms, block_m, block_ns):
            continue
        columns = sum(width // n for width, n in zip(widths, block_ns, strict=True))
        blocks, splits = pl.cdiv(tokens, block_m) * columns, 1
        # Inputs of 16 bits under weights of 8 make tiles of twice the width as heavy.
        if may_split and max(block_ns) <= _NARROWEST_UNSPLIT * (2 if gemms[0].widens else 1):
            splits = _count_splits(gemms[0], blocks, device)
        if _has_enough(gemms[0], blocks * splits, max(block_ns), device, splits=splits):
            break
    shares_sm = blocks * splits > device.cores
    tiles = [GemmTiling(block_m, block_n, 0, 0, splits=splits) for block_n in block_ns]
    pairs = zip(gemms, tiles, strict=True)
    return [fill_pipeline(*pair, device, shares_sm=shares_sm) for pair in pairs]


def specialised(
    gemms: Sequence[Gemm], choices: Sequence[Sequence[int]], tokens: int, device: Device
) -> list[GemmTiling] | None:
    """For two consumers: the cheapest tiles, if any fit. A choice has each product's `block_n`."""
    if any(gemm.most_consumers == 1 for gemm in gemms):
        return None
    options = []
    for block_m, block_ns in itertools.product((WGMMA_ROWS, TALLEST_BLOCK), choices):
        if _fit(gemms, block_m, block_ns):
            tiles = [GemmTiling(block_m, n, 0, 0, consumers=MOST_CONSUMERS) for n in block_ns]
            pairs = zip(gemms, tiles, strict=True)
            plan = [fill_pipeline(*pair, device, shares_sm=False) for pair in pairs]
            if max(map(GemmTiling.shared_bytes, plan, gemms)) <= device.on_chip_bytes:
                options.append(plan)

    def cost(tilings: list[GemmTiling]) -> tuple[bool, float]:
        pairs = list(zip(gemms, tilings, strict=True))
        is_shallow = any(
            t.stages < min(_GOOD_STAGES, t.count_steps(g.projection)) for g, t in pairs
        )
        return is_shallow, _cycles(pairs, tokens, device)

    return min(options, key=cost, default=None)


def fill_pipeline(gemm: Gemm, tile: GemmTiling, device: Device, *, shares_sm: bool) -> GemmTiling:
    """Gives a tile the deepest step that leaves three stages, and then as many stages as fit.

    Two blocks that share an SM get half of its memory each.
    """
    room, side_steps = device.on_chip_bytes // (2 if shares_sm else 1), gemm.epilogue.side_steps
    share = gemm.projection.fan_in // tile.splits
    depths = [k for k in gemm.block_ks if tile.splits == 1 or share % k == 0]
    depths = [k for k in depths if gemm.fits_registers(tile.block_m, tile.block_n, k)]

    def shaped(block_k: int, stages: int, side_stages: int) -> GemmTiling:
        stages, side_stages = min(stages, pl.cdiv(share, block_k)), min(side_stages, side_steps)
        return dataclasses.replace(tile, block_k=block_k, stages=stages, side_stages=side_stages)

    wishes = [shaped(k, _GOOD_STAGES, side_stages) for side_stages in (2, 1) for k in depths]
    tiling = next((t for t in wishes if t.shared_bytes(gemm) <= room), shaped(depths[-1], 2, 1))
    # The epilogue's feed grows first, since what it cannot hold is copied after the main loop.
    for side_stages in range(tiling.side_stages + 1, 9):
        if (grown := shaped(tiling.block_k, tiling.stages, side_stages)).shared_bytes(gemm) <= room:
            tiling = grown
    for stages in range(tiling.stages + 1, _MOST_STAGES + 1):
        if (grown := shaped(tiling.block_k, stages, tiling.side_stages)).shared_bytes(gemm) <= room:
            tiling = grown
    return tiling


def _cycles(pairs: Sequence[tuple[Gemm, GemmTiling]], tokens: int, device: Device) -> float:
    """The larger of the tensor cores' time, in whole waves of tasks, and L2's."""
    tasks, longest, loaded = 0, 0.0, 0
    for gemm, tiling in pairs:
        count = _count_tasks(gemm, tiling, tokens)
        row_bytes = gemm.projection.fan_in * gemm.input_dtype.itemsize
        tasks += count
        longest = max(longest, tiling.tile_tokens * tiling.block_n * row_bytes / _PRODUCTS_A_CYCLE)
        loaded += count * (tiling.tile_tokens + tiling.block_n) * row_bytes
    # One SM can draw about twice its share of L2's bandwidth.
    readers = min(2 * tasks, device.cores)
    return max(pl.cdiv(tasks, device.cores) * longest, loaded / (readers * _L2_BYTES_A_CYCLE))


def _count_tasks(gemm: Gemm, tiling: GemmTiling, tokens: int) -> int:
    return pl.cdiv(tokens, tiling.tile_tokens) * (gemm.projection.fan_out // tiling.block_n)


def _count_splits(gemm: Gemm, blocks: int, device: Device) -> int:
    """The fewest that give enough blocks, or else the most. Each has whole blocks of scales."""
    fan_in = gemm.projection.fan_in
    counts = [1, *(n for n in range(2, MOST_SPLITS + 1) if fan_in % (n * SCALE_BLOCK) == 0)]
    return next((n for n in counts if n * blocks >= _wanted_blocks(gemm, device)), counts[-1])


def _fit(
    gemms: Sequence[Gemm], block_m: int, block_ns: Sequence[int], most: int = WGMMA_MOST_COLUMNS
) -> bool:
    pairs = zip(gemms, block_ns, strict=True)
    return all(n <= most and g.takes_width(n) and g.fits_registers(block_m, n) for g, n in pairs)


def _wanted_blocks(gemm: Gemm, device: Device) -> int:
    """One warpgroup cannot widen weights as fast as memory brings them to its SM."""
    return enough_blocks(device) * (2 if gemm.widens else 1)


def _has_enough(
    gemm: Gemm, blocks: int, block_n: int, device: Device, *, splits: int = 1, shares: bool = False
) -> bool:
    """Or whether half of such a tile would not be worth a block. It `shares` a launch, or not."""
    weight_bytes = block_n * gemm.projection.fan_in * gemm.projection.weight.dtype.itemsize
    if weight_bytes < 2 * _FEWEST_BYTES * splits:
        return True
    # A narrower tile of widened weights takes as long.
    is_narrowest = gemm.widens and block_n <= gemm.slab
    wanted = enough_blocks(device) if shares else _wanted_blocks(gemm, device)
    return is_narrowest or blocks >= wanted


def _widest_tile(gemm: Gemm, most: int) -> int:
    width = gemm.projection.fan_out // gemm.groups
    divisors = (size for size in range(8, most + 1, 8) if width % size == 0)
    # The fewest rows of widened products are then left empty.
    return max(filter(gemm.takes_width, divisors), key=lambda n: (n == gemm.stored_channels(n), n))
