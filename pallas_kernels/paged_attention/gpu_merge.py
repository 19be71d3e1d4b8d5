"""The second launch of GPU attention, which merges the partial results of the split groups.

A block has one row of the group that opens in its part and goes on into the next, if there is one.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device
from pallas_kernels.common.softmax import LOWEST_SCORE, mean_factor
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.limits import THREADS
from pallas_kernels.gpu.memory import load_vector, store
from pallas_kernels.paged_attention.gpu_plan import CONTINUES, OPENS, Plan
from pallas_kernels.paged_attention.gpu_tiling import GpuTiling

# The loads of this many parts are in flight together.
_UNROLL = 8


def merge_parts(
    plan: Plan,
    results: tuple[Array, Array],
    partials: tuple[Array, Array],
    tiling: GpuTiling,
    device: Device,
) -> tuple[Array, ...]:
    """Fills in the split groups' rows of `results`. Each pair is an `out` and its `lse`."""
    (_, heads, latent), head_blocks = results[0].shape, partials[0].shape[2]
    # Every warp holds all of a vector that the threads do not divide, so such a one is cut up.
    width = latent if latent % THREADS == 0 else 64
    # The interpreter is slow to start a block.
    block_rows = tiling.rows if device.interpret else 1

    def kernel(
        block: Block, inputs: tuple[Plan, tuple[Ref, Ref]], _: None, out: Ref, lse: Ref
    ) -> None:
        (plan, (outs, lses)), (part, head_block, rows, strip) = inputs, block.at
        first_token, share = plan.first_tokens[part + 1], plan.share[0]
        group, channels = plan.group_at(first_token), pl.ds(strip * width, width)

        def merge(row: Array) -> None:
            token = first_token + lax.div(row, tiling.block_heads)
            head = head_block * tiling.block_heads + lax.rem(row, tiling.block_heads)

            @pl.when((token < first_token + group.size) & (head < heads))
            def _exists() -> None:
                own = outs.at[:, :, head_block, row, channels], lses.at[:, :, head_block, row]
                merged, merged_lse = _merge_row(*own, part, lax.div(group.end - 1, share))
                store(out.at[token, head, channels], merged.astype(out.dtype))

                @pl.when(strip == 0)
                def _once() -> None:
                    lse[token, head] = merged_lse

        opens_here = (first_token < len(out)) & (lax.div(group.start, share) == part)
        pl.when(opens_here)(lambda: pl.loop(rows * block_rows, (rows + 1) * block_rows)(merge))

    return launch(
        kernel,
        name="mla_merge_parts",
        interpret=device.interpret,
        grid=(tiling.num_parts - 1, head_blocks, tiling.rows // block_rows, latent // width),
        inputs=(plan, partials),
        in_place=results,
        starts_early=True,
    )[1]


def _merge_row(outs: Ref, lses: Ref, first: Array, last: Array) -> tuple[Array, Array]:
    """An online softmax over the parts from `first` to `last`, with their `lse` as the score."""

    def add_parts(turn: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        highest, total, acc = state
        wanted = [first + 1 + turn * _UNROLL + i for i in range(_UNROLL)]
        parts = [jnp.minimum(part, last) for part in wanted]
        values = [load_vector(outs.at[part, CONTINUES]) for part in parts]
        scores = [
            jnp.where(part == asked, lses[part, CONTINUES], -jnp.inf)
            for part, asked in zip(parts, wanted, strict=True)
        ]
        new_highest = functools.reduce(jnp.maximum, scores, highest)
        rescale = jnp.exp(highest - new_highest)
        total, acc = total * rescale, acc * rescale
        for score, value in zip(scores, values, strict=True):
            weight = jnp.exp(score - new_highest)
            total, acc = total + weight, acc + value * weight
        return new_highest, total, acc

    # Under a selection, a row may have no key in this part, or in any.
    highest = jnp.maximum(lses[first, OPENS], LOWEST_SCORE)
    state = highest, jnp.exp(lses[first, OPENS] - highest), load_vector(outs.at[first, OPENS])
    turns = lax.div(last - first + _UNROLL - 1, _UNROLL)
    highest, total, acc = lax.fori_loop(0, turns, add_parts, state)
    return acc * mean_factor(total, 1.0), highest + jnp.log(total)
