"""The second launch of GPU attention, which merges the partial results of the split groups.

A block has one row of the group that opens in its part and goes on into the next, if there is one.
"""

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.compat import pl
from pallas_kernels.common.device import Device
from pallas_kernels.common.softmax import LOWEST_SCORE, SoftmaxState, add_terms, mean_factor
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu.launch import Block, launch
from pallas_kernels.gpu.limits import THREADS
from pallas_kernels.gpu.memory import load_vector, store
from pallas_kernels.paged_attention.gpu_plan import CONTINUES, OPENS, Plan
from pallas_kernels.paged_attention.gpu_task import Results
from pallas_kernels.paged_attention.gpu_tiling import GpuTiling

# The loads of this many parts are in flight together.
_UNROLL = 8


def merge_parts(
    plan: Plan, results: Results, tiling: GpuTiling, device: Device
) -> tuple[Array, ...]:
    """Returns `out` and `lse`, with the rows of the split groups filled in."""
    (_, heads, latent), head_blocks = results.out.shape, results.partial_out.shape[2]
    # Every warp holds all of a vector that the threads do not divide, so such a one is cut up.
    width = latent if latent % THREADS == 0 else 64
    # The interpreter is slow to start a block.
    block_rows = tiling.rows if device.interpret else 1

    def kernel(block: Block, plan: Plan[Ref], outs: Ref, lses: Ref, out: Ref, lse: Ref) -> None:
        part, head_block, rows, strip = block.at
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

        @pl.when(opens_here)
        def _merge_rows() -> None:
            pl.loop(rows * block_rows, (rows + 1) * block_rows)(merge)

    return launch(
        kernel,
        name="mla_merge_parts",
        interpret=device.interpret,
        grid=(tiling.num_parts - 1, head_blocks, tiling.rows // block_rows, latent // width),
        inputs=(plan, results.partial_out, results.partial_lse),
        in_place=(results.out, results.lse),
        starts_early=True,
    )[1]


def _merge_row(outs: Ref, lses: Ref, first: Array, last: Array) -> tuple[Array, Array]:
    """An online softmax over the parts from `first` to `last`, with their `lse` as the score."""

    def add_parts(turn: Array, state: SoftmaxState) -> SoftmaxState:
        wanted = [first + 1 + turn * _UNROLL + i for i in range(_UNROLL)]
        parts = [jnp.minimum(part, last) for part in wanted]
        values = [load_vector(outs.at[part, CONTINUES]) for part in parts]
        scores = [
            jnp.where(part == asked, lses[part, CONTINUES], -jnp.inf)
            for part, asked in zip(parts, wanted, strict=True)
        ]
        return add_terms(state, list(zip(scores, values, strict=True)))

    # Under a selection, a row may have no key in this part, or in any.
    highest = jnp.maximum(lses[first, OPENS], LOWEST_SCORE)
    total = jnp.exp(lses[first, OPENS] - highest)
    state = SoftmaxState(highest, total, load_vector(outs.at[first, OPENS]))
    turns = lax.div(last - first + _UNROLL - 1, _UNROLL)
    highest, total, acc = lax.fori_loop(0, turns, add_parts, state)
    return acc * mean_factor(total, 1.0), highest + jnp.log(total)
