"""Runs the tasks of some products in one launch, in one of two ways.

With one consumer, a block is one warpgroup. It has one task, and starts its own copies. Small
blocks like these spread a decode over the SMs.

With two, a block stays on its SM and walks many tasks. A third warpgroup, the producer, starts all
copies, and runs ahead into the next task while the consumers finish the last. Each consumer has
half of a tile's tokens, and both read the same weights.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.branches import run_if
from pallas_kernels.common.compat import pl, plgpu
from pallas_kernels.common.device import Device
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.types import Ref
from pallas_kernels.gpu import launch
from pallas_kernels.gpu.gemm import ByFeed, Outputs, Product, Scratch, Task, Vectors
from pallas_kernels.gpu.launch import Block
from pallas_kernels.gpu.limits import CONSUMER_REGISTERS, PRODUCER_REGISTERS
from pallas_kernels.gpu.memory import repeated, smem
from pallas_kernels.gpu.ring import Feed, Operands, Ring, await_last_releases
from pallas_kernels.gpu.staging import await_stores

T = TypeVar("T")
Products = Sequence[Product[object]]

# Larger clusters do not tile all of the SMs, so a grid that stayed would need a second wave.
_LARGEST_STAYING_CLUSTER = 2


class _Rings(NamedTuple):
    operands: Ring[Operands]
    vectors: Ring[Vectors[Ref]] | None
    side: Ring[object] | None


def launch_products(
    products: Products, *, name: str, layer: LayerIndex | None, device: Device, cluster: int = 1
) -> list[Outputs]:
    """Returns each product's outputs. All must have the same number of consumers."""
    products = [product.as_launched(layer) for product in products]
    if device.interpret and launch.REPLAY_THREADS:
        products = [_with_one_consumer(product) for product in products]
    consumers = products[0].tiling.consumers
    *firsts, tasks = itertools.accumulate((p.count_tasks(cluster) for p in products), initial=0)
    stays = consumers > 1 and cluster <= _LARGEST_STAYING_CLUSTER
    clusters = min(tasks, device.cores // cluster) if stays else tasks
    is_decode = products[0].tokens <= products[0].tiling.block_m

    def prefetch(block: Block, refs: Products, layer: None) -> None:
        for product, first in zip(refs, firsts, strict=True):
            _if_own_task(block, product, first, product.prefetch_weights)

    def kernel(
        block: Block, refs: Products, layer: LayerIndex[Ref] | None, outs: list[Outputs[Ref]]
    ) -> None:
        products = [product.at_layer(layer) for product in refs]
        if consumers > 1:
            _run_specialised(block, products, firsts, clusters, outs)
            return
        if device.is_blackwell and cluster > 1:
            # An SM has tensor memory for two blocks. A third would wait for it, and its cluster for
            # that block, which may be a deadlock. This leaves no room for a third.
            ballast = smem((device.on_chip_bytes // 3,), jnp.int8)
            pl.run_scoped(lambda _: plgpu.commit_smem(), ballast)
        for product, first, out in zip(products, firsts, outs, strict=True):
            _if_own_task(block, product, first, functools.partial(_run_alone, product, out))

    (outputs,), _ = launch.launch(
        kernel,
        name=name,
        interpret=device.interpret,
        grid=(clusters,),
        cluster=cluster,
        warpgroups=consumers + 1 if consumers > 1 else 1,
        inputs=(products, layer),
        outputs=[[product.outputs() for product in products]],
        starts_early=True,
        # A layer's index may be the result of the launch before, and so cannot be read yet.
        prefetch=prefetch if is_decode and consumers == 1 and layer is None else None,
    )
    return outputs


def _with_one_consumer(product: Product[T]) -> Product[T]:
    return dataclasses.replace(product, tiling=dataclasses.replace(product.tiling, consumers=1))


def _if_own_task(
    block: Block, product: Product[object], first: int, run: Callable[[Task], None]
) -> None:
    index = block.at[0] - first

    @pl.when((index >= 0) & (index < product.count_tasks(block.cluster)))
    def _own_task() -> None:
        task = product.task(block, index, 0)
        run_if(task.column < product.columns, run, task)


def _for_each_feed(
    function: Callable[..., T], feeds: ByFeed[Feed[object]], *others: ByFeed[object]
) -> ByFeed[T]:
    groups = zip(feeds, *others, strict=True)
    return ByFeed._make(None if group[0] is None else function(*group) for group in groups)


def _run_alone(product: Product[object], out: Outputs[Ref], task: Task) -> None:
    """All that the epilogue takes is requested before the main loop, so that none is waited for."""
    feeds = product.feeds()
    # The operands get a scope of their own, whose bytes the epilogue's scratch then reuses.
    early = _for_each_feed(Feed.buffers, feeds)._replace(operands=None)

    def run(buffers: ByFeed[object], filled: ByFeed[Ref]) -> None:
        rings = _Rings._make(_for_each_feed(Ring, feeds, product.sources(task), buffers, filled))

        def multiply(operands: Operands, staged: Ref | None) -> list[Array]:
            main = dataclasses.replace(rings.operands, buffers=operands)
            for ring in filter(None, (main, rings.vectors, rings.side)):
                ring.fill_first()
            if product.prefetches_side and rings.side is not None:
                rings.side.prefetch_rest()
            return product.multiply(task, main, staged)

        def finish(scratch: Scratch) -> None:
            product.finish(task, slabs, rings.side, scratch, out)
            await_stores()

        staged = product.staged_weights()
        sums = pl.run_scoped(multiply, feeds.operands.buffers(), staged)
        slabs = product.dequantize(task, product.upright(sums), rings.vectors)
        plgpu.commit_smem()  # No warp may still be reading the bytes that the scratch reuses.
        pl.run_scoped(finish, product.scratch())

    pl.run_scoped(run, early, _for_each_feed(Feed.filled_barriers, feeds))


class _Barriers(NamedTuple):
    filled: ByFeed[Ref]
    emptied: ByFeed[Ref]


def _run_specialised(
    block: Block, products: Products, firsts: list[int], clusters: int, outs: list[Outputs[Ref]]
) -> None:
    consumers = products[0].tiling.consumers

    def run(barriers: list[_Barriers]) -> None:
        for product, first, out, own in zip(products, firsts, outs, barriers, strict=True):
            # The tasks of all products are dealt out in one round robin.
            start = lax.rem(block.at[0] + (-first) % clusters, clusters)
            _Walk(block, product, out, start, clusters, own).run()

    # Pallas hands a scope's barriers on to later scopes, but only a warpgroup that waited for one
    # knows its phase. So each product has barriers of its own, for the whole kernel.
    barriers = [
        _Barriers(
            _for_each_feed(Feed.filled_barriers, product.feeds()),
            _for_each_feed(lambda feed: feed.emptied_barriers(consumers), product.feeds()),
        )
        for product in products
    ]
    pl.run_scoped(run, barriers, collective_axes=launch.WARPGROUP_AXIS)


@dataclasses.dataclass(frozen=True)
class _Walk:
    """A block's way through its tasks of one product, which lie `stride` apart."""

    block: Block
    product: Product[object]
    out: Outputs[Ref]
    start: Array
    stride: int
    barriers: _Barriers

    def run(self) -> None:
        consumers = self.product.tiling.consumers

        def in_roles(buffers: ByFeed[object], scratch: Scratch) -> None:
            consume = functools.partial(self._consume, buffers, scratch)
            produce = functools.partial(self._produce, buffers)
            lax.cond(self.block.warpgroup == consumers, produce, consume)

        # All warpgroups meet on the way into this scope, so no earlier one still uses its bytes.
        scratch = self.product.scratch()
        pl.run_scoped(
            in_roles,
            _for_each_feed(Feed.buffers, self.product.feeds()),
            jax.tree.map(lambda allocation: repeated(allocation, consumers), scratch),
            collective_axes=launch.WARPGROUP_AXIS,
        )

    def _produce(self, buffers: ByFeed[object]) -> None:
        plgpu.set_max_registers(PRODUCER_REGISTERS, action="decrease")

        @self._for_each_turn
        def _task(turn: Array) -> None:
            rings = list(filter(None, self._rings(self._task(turn, 0), turn, buffers)))
            # This is the order in which consumers release slots, so no wait here can deadlock.
            for ring in rings:
                ring.fill_first()
            for ring in rings:
                ring.fill_rest()

        for feed, emptied in zip(self.product.feeds(), self.barriers.emptied, strict=True):
            if feed is not None and emptied is not None:
                await_last_releases(feed, emptied, self._has_turn(0))

    def _consume(self, buffers: ByFeed[object], scratch: Scratch) -> None:
        plgpu.set_max_registers(CONSUMER_REGISTERS, action="increase")
        product, consumer = self.product, self.block.warpgroup
        own_scratch = jax.tree.map(lambda ref: ref.at[consumer], scratch)

        @self._for_each_turn
        def _task(turn: Array) -> None:
            task = self._task(turn, consumer)
            rings = self._rings(task, turn, buffers)
            sums = product.multiply(task, rings.operands, None)
            slabs = product.dequantize(task, sums, rings.vectors)
            await_stores(only_reads=True)
            product.finish(task, slabs, rings.side, own_scratch, self.out)

        await_stores()
        plgpu.commit_smem()  # The next product's copies may land on bytes that were stored here.

    def _for_each_turn(self, run: Callable[[Array], None]) -> None:
        """A loop over a count of the tasks would keep that count in a register, and spill it."""

        def advance(turn: Array) -> Array:
            run(turn)
            return turn + 1

        lax.while_loop(self._has_turn, advance, cast(Array, 0))

    def _has_turn(self, turn: Array | int) -> Array:
        return self.start + turn * self.stride < self.product.count_tasks(self.block.cluster)

    def _task(self, turn: Array, consumer: Array | int) -> Task:
        return self.product.task(self.block, self.start + turn * self.stride, consumer)

    def _rings(self, task: Task, turn: Array, buffers: ByFeed[object]) -> _Rings:
        feeds, sources = self.product.feeds(), self.product.sources(task)
        rings = _for_each_feed(Ring, feeds, sources, buffers, *self.barriers)
        return _Rings._make(
            ring and dataclasses.replace(ring, first=turn * ring.feed.steps) for ring in rings
        )
