"""`Parallel`: the ops on a mesh, each in a `shard_map` so that its kernels run on every device."""

import dataclasses
import os
from collections.abc import Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from mla_jax.cache.cache import Cache
from mla_jax.cache.create import init_cache
from mla_jax.cache.sharding import cache_specs, split_cache
from mla_jax.checkpoint.stack import load_layers
from mla_jax.layers.attention_layer import sharding as attention_layer
from mla_jax.models.config import Config
from mla_jax.models.weights import Weights, split_weights
from mla_jax.ops.compressor import sharding as compressor
from mla_jax.ops.copy_pages import sharding as copy_pages
from mla_jax.ops.expand_kv import sharding as expand_kv
from mla_jax.ops.export_pages import sharding as export_pages
from mla_jax.ops.import_pages import sharding as import_pages
from mla_jax.ops.indexer import sharding as indexer
from mla_jax.ops.merge_attention import sharding as merge_attention
from mla_jax.ops.mla_preprocess import sharding as mla_preprocess
from mla_jax.ops.mla_prolog import sharding as mla_prolog
from mla_jax.ops.paged_attention import sharding as paged_attention
from mla_jax.ops.prepare_batch import sharding as prepare_batch
from mla_jax.ops.project_out import sharding as project_out
from mla_jax.ops.quant_matmul import sharding as quant_matmul
from mla_jax.ops.read_cache import sharding as read_cache
from mla_jax.ops.reshape_and_cache import sharding as reshape_and_cache
from mla_jax.ops.top_k import sharding as top_k
from mla_jax.ops.write_cache import sharding as write_cache
from mla_jax.quant.sharding import split_projection
from mla_jax.runtime import checks, donation
from mla_jax.runtime.mesh import MeshAxes, divide, place
from mla_jax.runtime.settings import usual_settings
from mla_jax.runtime.types import Scale, Tensor
from pallas_kernels.common.operands import Projection

Shardable = TypeVar("Shardable", Weights, Cache, Projection)


@dataclasses.dataclass(frozen=True)
class Parallel(MeshAxes):
    """Tensor parallelism over heads, data parallelism over sequences, or both.

    Its methods take the arguments of the ops of the same name. Along `data`, each device has an
    equal share of the tokens, the sequences and the cache's pages, and slots and page ids count
    within that share. `cu_q_lens` is then `[shares, sequences of a share + 1]`. Only
    `export_pages` and `import_pages` count pages over all shares.

    Args:
      mesh: a `jax.sharding.Mesh`.
      heads: the mesh's axis, or axes, that heads are split over.
      data: those that tokens, sequences and pages are split over.

    Raises:
      ValueError: an axis is not the mesh's, or is in both.
      TypeError: `mesh` is no mesh.
    """

    mla_preprocess = mla_preprocess.on_mesh
    mla_prolog = mla_prolog.on_mesh
    write_cache = write_cache.on_mesh
    read_cache = read_cache.on_mesh
    copy_pages = copy_pages.on_mesh
    export_pages = export_pages.on_mesh
    import_pages = import_pages.on_mesh
    reshape_and_cache = reshape_and_cache.on_mesh
    quant_matmul = quant_matmul.on_mesh
    paged_attention = paged_attention.on_mesh
    indexer = indexer.on_mesh
    compressor = compressor.on_mesh
    top_k = top_k.on_mesh
    expand_kv = expand_kv.on_mesh
    merge_attention = merge_attention.on_mesh
    project_out = project_out.on_mesh
    prepare_batch = prepare_batch.on_mesh
    attention_layer = attention_layer.on_mesh

    def specs(self, value: Shardable) -> Shardable:
        """How the ops split a value over the mesh.

        Args:
          value: `Weights`, a `Cache`, or the result of `quantize`.

        Returns:
          The same tree, with a `PartitionSpec` in the place of each array.

        Raises:
          ValueError: its heads, pages or outputs do not divide over the mesh.
          TypeError: it is none of those three.
        """
        if isinstance(value, Cache):
            return split_cache(self, value).specs
        if isinstance(value, Projection):
            return split_projection(self, value).specs
        return split_weights(self, value).specs

    def shard(self, value: Shardable) -> Shardable:
        """Places a value on the mesh. Do it once: an op would do it at every call.

        Args:
          value: as for `specs`. A cache that has to move is copied, and the one given stays usable.

        Returns:
          The same tree, split as `specs` says.

        Raises:
          ValueError: it was donated or deleted, or `specs` refuses it.
          TypeError: as `specs` does.
        """
        specs = self.specs(value)
        checks.alive("value", value)
        placed = place(self, value, specs)
        # `device_put` may reuse a buffer, which a write to either cache would take from the other.
        return (
            jax.tree.map(donation.unshared, placed, value) if isinstance(value, Cache) else placed
        )

    @usual_settings()
    def init_cache(
        self,
        config: Config,
        num_pages: int,
        page_size: int = 128,
        dtype: DTypeLike = jnp.bfloat16,
        *,
        layout: str | None = None,
        packing: int | None = None,
        scale: Scale | None = None,
        num_layers: int | None = None,
        indexer_dtype: DTypeLike | None = None,
        window_pages: int | None = None,
        window_page_size: int = 128,
    ) -> Cache:
        """A zeroed cache on the mesh. Each device allocates only its own share.

        Args:
          config: as for `mla_jax.init_cache`, like `page_size`, `dtype`, `layout`, `packing`,
            `scale`, `num_layers`, `indexer_dtype` and `window_page_size`.
          num_pages: of all shares together, like `window_pages`.

        Returns:
          A `Cache` whose pages are split along `data`.

        Raises:
          ValueError: the pages do not divide along `data`, or `mla_jax.init_cache` refuses a share.
          TypeError: as `mla_jax.init_cache` does.
        """
        num_pages = checks.count("num_pages", num_pages, may_be_zero=window_pages is not None)
        pages = divide(self, self.data, num_pages, f"num_pages is {num_pages}")
        if window_pages is not None:
            window_pages = checks.count("window_pages", window_pages)
            window_pages = divide(self, self.data, window_pages, f"window_pages is {window_pages}")

        if isinstance(scale, jax.Array):
            # Once it is an argument of the program, its value can no longer be refused.
            layers = 1 if num_layers is None else checks.count("num_layers", num_layers)
            scale = checks.scale("scale", scale, (1, layers))
        traced = place(self, scale, jax.P()) if isinstance(scale, jax.Array) else None

        def make_share(traced: Tensor | None) -> Cache:
            return init_cache(
                config,
                pages,
                page_size,
                dtype,
                layout=layout,
                packing=packing,
                scale=scale if traced is None else traced,
                num_layers=num_layers,
                indexer_dtype=indexer_dtype,
                window_pages=window_pages,
                window_page_size=window_page_size,
            )

        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            specs = cache_specs(jax.eval_shape(make_share, traced), self.data)
        make = jax.shard_map(make_share, mesh=self.mesh, in_specs=jax.P(), out_specs=specs)
        return jax.jit(make)(traced)

    def load_layers(
        self,
        path_or_hub_id: str | os.PathLike[str],
        layers: Iterable[int] | None = None,
        *,
        quant: str | None = None,
        dtype: DTypeLike | None = None,
        input_norm: bool | None = None,
        revision: str | None = None,
        prolog_only: bool = False,
        kv_dtype: DTypeLike = jnp.float8_e4m3fn,
        adapter: str | os.PathLike[str] | None = None,
        **overrides: object,
    ) -> Weights:
        """`mla_jax.load_layers` with `parallel=self`.

        Args:
          path_or_hub_id: as there, like `layers`, `quant`, `dtype`, `input_norm`, `revision`,
            `prolog_only`, `kv_dtype`, `adapter` and `**overrides`.

        Returns:
          Stacked `Weights`, with their heads split along `heads`.

        Raises:
          OSError: as `mla_jax.load_layers` does, like `ValueError` and `TypeError`.
        """
        return load_layers(
            path_or_hub_id,
            layers,
            self,
            quant=quant,
            dtype=dtype,
            input_norm=input_norm,
            revision=revision,
            prolog_only=prolog_only,
            kv_dtype=kv_dtype,
            adapter=adapter,
            **overrides,
        )
