"""Which keys each query sees."""

from typing import Generic

import chex
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.records import record, static
from pallas_kernels.common.types import Leaf

_MOST_COMPARISONS = 2**20


@record
class RaggedMask(Generic[Leaf]):
    """Ragged sequences. A row sees all keys of its own or, if `causal`, those up to itself.

    The lengths must be consistent. A sequence has a `kv_len` of 0, or else has at least one row,
    and room for its keys in its page table. If `causal`, its rows are its last keys.

    With a `sliding_window`, a row that "sees" n keys attends only to that many of the last.
    """

    kv_lens: Leaf  # [sequences], with the new tokens. A length of 0 makes the rows padding.
    cu_q_lens: Leaf  # [sequences + 1], rising, and within the tokens
    causal: bool = static(default=True)
    call_tokens: int | None = static(default=None)  # if these rows are a block of a longer call
    sliding_window: int | None = static(default=None)

    def mean_tokens(self, tokens: int) -> int:
        """All that shapes tell of a sequence's tokens, in a batch of that many."""
        return min(-(-(self.call_tokens or tokens) // len(self.kv_lens)), tokens)

    def visible_keys(self, sequence: Array, stop: Array) -> Array:
        """How many keys the row just ahead of `stop` sees."""
        return self.keys_ahead(self.kv_lens[sequence], self.cu_q_lens[sequence + 1] - stop)

    def keys_ahead(self, keys: Array, rows: Array) -> Array:
        """How many keys a row sees that lies `rows` ahead of one that sees `keys`."""
        return keys - rows if self.causal else keys

    def skipped_keys(self, keys: Array, rows: Array, multiple: int) -> Array:
        """The keys before the windows of `rows`, whose last sees `keys`. It is rounded down."""
        assert self.sliding_window is not None
        before = jnp.maximum(keys - (rows - 1) - self.sliding_window, 0)
        return lax.div(before, jnp.int32(multiple)) * multiple

    def most_pages(self, rows: int, page_size: int, pages_per_sequence: int) -> int:
        """How many pages that many rows of a sequence may need."""
        if self.sliding_window is None:
            return pages_per_sequence
        return min(window_pages(rows, page_size, self.sliding_window), pages_per_sequence)

    def sequence_of_rows(self: "RaggedMask", tokens: int) -> Array:
        """Padding counts to the nearest sequence."""
        return count_at_most(self.cu_q_lens[1:-1], tokens)

    def keys_of_rows(self: "RaggedMask", tokens: int) -> Array:
        """How many keys each row sees. Padding sees none."""
        rows, sequence = jnp.arange(tokens, dtype=jnp.int32), self.sequence_of_rows(tokens)
        is_live = (self.kv_lens[sequence] > 0) & (rows >= self.cu_q_lens[0])
        is_live &= rows < self.cu_q_lens[sequence + 1]
        return jnp.where(is_live, self.visible_keys(sequence, rows + 1), 0)

    def slice_rows(self: "RaggedMask", start: Array, size: int) -> "RaggedMask":
        """For `size` rows from `start`. A sequence that goes on past them has fewer keys so far."""
        bounds = self.cu_q_lens - start
        cu_q_lens = jnp.clip(bounds, 0, size)
        keys = self.keys_ahead(self.kv_lens, bounds[1:] - cu_q_lens[1:])
        is_live = (jnp.diff(cu_q_lens) > 0) & (self.kv_lens > 0)
        kv_lens = jnp.where(is_live, keys, 0)
        return RaggedMask(kv_lens, cu_q_lens, self.causal, sliding_window=self.sliding_window)

    def check(self, sequences: int) -> None:
        chex.assert_shape([self.kv_lens, self.cu_q_lens], [(sequences,), (sequences + 1,)])
        chex.assert_type([self.kv_lens, self.cu_q_lens], jnp.int32)


def count_at_most(values: Array, limits: int) -> Array:
    """For each of `range(limits)`, how many `values` are no greater. None may be negative."""
    if len(values) * limits > _MOST_COMPARISONS:
        histogram = jnp.zeros(limits, jnp.int32).at[values].add(1, mode="drop")
        return jnp.cumsum(histogram, dtype=jnp.int32)
    # This is one fused launch, but a CPU keeps each comparison in memory.
    limit = jnp.arange(limits, dtype=jnp.int32)
    return jnp.searchsorted(values, limit, side="right", method="compare_all")


def window_pages(tokens: int, page_size: int, window: int) -> int:
    """The most pages that the windows of that many successive tokens can touch."""
    return -(-(tokens + window - 2) // page_size) + 1


def hide_keys(
    scores: Array, key_index: Array, visible: Array, sliding_window: int | None = None
) -> Array:
    """Keeps the scores of each row's first `visible` keys, or of the last few among those."""
    is_seen = key_index < visible
    if sliding_window is not None:
        is_seen &= key_index >= visible - sliding_window
    return jnp.where(is_seen, scores, -jnp.inf)
