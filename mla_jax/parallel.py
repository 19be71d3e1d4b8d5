"""The ops on a mesh: each in a `shard_map`, so that its kernels run on every device."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array, P, lax

from mla_jax import checks, partition
from mla_jax.batch import host_batch
from mla_jax.cache import Cache, check_cache, init_cache
from mla_jax.config import Config
from mla_jax.ops.attention import AttentionResult, paged_attention
from mla_jax.ops.cache_access import host_layer, host_slots, read_cache, write_cache
from mla_jax.ops.copy_pages import copy_pages, host_pages
from mla_jax.ops.front import check_paired, host_layer_of
from mla_jax.ops.layer import LayerResult, attention_layer
from mla_jax.ops.matmul import quant_matmul
from mla_jax.ops.preprocess import PreprocessResult, mla_preprocess
from mla_jax.ops.project_out import check_has_output, project_out
from mla_jax.ops.prolog import PrologResult, mla_prolog
from mla_jax.ops.reshape_and_cache import reshape_and_cache
from mla_jax.partition import Axis
from mla_jax.weights import Weights, check_weights, count_heads
from pallas_kernels.operands import Projection

# An argument, with its partition specs.
_Split = tuple[Any, Any]
_DONATED = ("key_cache", "value_cache", "cache")


@dataclasses.dataclass(frozen=True)
class Parallel:
    """Tensor parallelism over heads, data parallelism over sequences, or both.

    Its methods take the arguments of the ops of the same name. Along `data`, each device has an
    equal share of the tokens, the sequences and the cache's pages, and slots and page ids count
    within that share. `cu_q_lens` is then `[shares, sequences of a share + 1]`.

    Args:
      mesh: a `jax.sharding.Mesh`.
      heads: the mesh's axis, or axes, that heads are split over.
      data: those that tokens, sequences and pages are split over.
    """

    mesh: jax.sharding.Mesh
    heads: Axis = None
    data: Axis = None

    def __post_init__(self) -> None:
        checks.instance("mesh", self.mesh, jax.sharding.Mesh, "jax.make_mesh")
        for role in ("heads", "data"):
            for name in _names(getattr(self, role)):
                if name not in self.mesh.axis_names:
                    raise ValueError(
                        f"{role} is {name!r}, expected an axis of the mesh {dict(self.mesh.shape)}"
                    )
        if shared := {*_names(self.heads)} & {*_names(self.data)}:
            raise ValueError(
                f"heads and data both have the axis {shared.pop()!r}, expected one each"
            )

    def specs(self, value: Any) -> Any:
        """`PartitionSpec`s in the shape of `Weights`, a `Cache`, or the result of `quantize`."""
        if isinstance(value, Cache):
            self._divide("cache has", value.num_pages, "pages", self.data)
            return partition.cache_specs(value, self.data)
        if isinstance(value, Projection):
            self._divide("projection has", value.weight.shape[-2], "outputs", self.heads)
            return partition.by_output(value, self.heads)
        check_weights(value)
        self._divide("weights have", count_heads(value), "heads", self.heads)
        partition.check_output_blocks(value, self._size(self.heads))
        return partition.weight_specs(value, self.heads)

    def shard(self, value: Any) -> Any:
        """Places what `specs` takes on the mesh. Do it once: an op would do it at every call."""
        return self._place(value, self.specs(value))

    def init_cache(self, config: Config, num_pages: int, *args: Any, **options: Any) -> Cache:
        """`num_pages` counts all shares. Each device allocates only its own."""
        pages = self._divide("num_pages is", checks.count("num_pages", num_pages), "", self.data)
        make = functools.partial(init_cache, config, pages, *args, **options)
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            specs = partition.cache_specs(jax.eval_shape(make), self.data)
        return jax.jit(jax.shard_map(make, mesh=self.mesh, in_specs=(), out_specs=specs))()

    def mla_preprocess(
        self,
        x: Any,
        weights: Weights,
        cos: Any,
        sin: Any,
        cache: Any = None,
        slots: Any = None,
        **options: Any,
    ) -> PreprocessResult:
        arguments = self._front(x, weights, cos, sin, cache, slots, options)
        if (kv_scale := options.pop("kv_scale", None)) is not None:
            arguments["kv_scale"] = checks.scale("kv_scale", kv_scale), P()
        rows, by_head = P(self.data), P(self.data, self.heads)
        q_nope = P(self.heads, self.data) if options.get("head_major") else by_head
        specs: Any = q_nope, by_head, arguments["cache"][1], rows, rows, rows
        return self._run(mla_preprocess, arguments, PreprocessResult(*specs), options)

    def mla_prolog(
        self,
        x: Any,
        weights: Weights,
        cos: Any,
        sin: Any,
        cache: Any = None,
        slots: Any = None,
        **options: Any,
    ) -> PrologResult:
        arguments, rows = self._front(x, weights, cos, sin, cache, slots, options), P(self.data)
        specs: Any = P(self.data, self.heads), rows, rows, rows, arguments["cache"][1]
        return self._run(mla_prolog, arguments, PrologResult(*specs), options)

    def write_cache(
        self, cache: Cache, latent: Any, k_rope: Any, slots: Any, **options: Any
    ) -> Cache:
        arguments = self._cache(cache, options) | self._rows(
            latent=latent, k_rope=k_rope, slots=host_slots(slots, self._share_of(cache))
        )
        return self._run(write_cache, arguments, arguments["cache"][1], options)

    def read_cache(self, cache: Cache, slots: Any, **options: Any) -> tuple[Array, Array | None]:
        arguments = self._cache(cache, options)
        arguments |= self._rows(slots=host_slots(slots, self._share_of(cache)))
        return self._run(read_cache, arguments, P(self.data), options, donate=False)

    def reshape_and_cache(
        self,
        key: Any,
        value: Any,
        key_cache: Any,
        value_cache: Any,
        slot_mapping: Any,
        *,
        layout: str = "nd",
        **options: Any,
    ) -> tuple[Array, Array | None]:
        """Blocks are split along `data`, and the keys' heads along `heads`."""
        checks.array("key_cache", key_cache, blocks=None, **dict.fromkeys("abc"))
        blocks = self._divide("key_cache has", key_cache.shape[0], "blocks", self.data)
        size = key_cache.shape[2 if layout == "nz" else 1]
        slots = checks.host_indices("slot_mapping", slot_mapping, blocks * size, "a share's slots")
        spec = P(self.data, self.heads) if layout == "nz" else P(self.data, None, self.heads)
        arguments = self._by_head(key=key, value=value) | self._rows(slot_mapping=slots)
        arguments |= {"key_cache": (key_cache, spec), "value_cache": (value_cache, spec)}
        return self._run(reshape_and_cache, arguments, spec, options | {"layout": layout})

    def quant_matmul(self, x: Any, projection: Projection, **options: Any) -> Array:
        """`x` is `[tokens, in]`. The output channels are split along `heads`."""
        checks.instance("projection", projection, Projection, "quantize")
        checks.array("x", x, tokens=None, fan_in=None)
        arguments = self._rows(x=x) | {"projection": (projection, self.specs(projection))}
        return self._run(quant_matmul, arguments, P(self.data, self.heads), options)

    def paged_attention(
        self,
        q_nope: Any,
        q_rope: Any,
        cache: Cache,
        page_table: Any,
        kv_lens: Any,
        cu_q_lens: Any,
        *,
        sm_scale: Any,
        **options: Any,
    ) -> AttentionResult:
        arguments = self._by_head(q_nope=q_nope, q_rope=q_rope) | self._cache(cache, options)
        arguments |= self._batch(q_nope.shape[0], cache, page_table, kv_lens, cu_q_lens)
        arguments["sm_scale"] = checks.scale("sm_scale", sm_scale), P()
        by_head = P(self.data, self.heads)
        return self._run(paged_attention, arguments, by_head, options, donate=False)

    def attention_layer(
        self,
        x: Any,
        weights: Weights,
        cache: Cache,
        page_table: Any,
        kv_lens: Any,
        cu_q_lens: Any,
        **options: Any,
    ) -> LayerResult:
        """Its only collective is the sum of the output projection over `heads`."""
        check_cache(cache)
        arguments = self._rows(x=x) | self._model(weights, cache, options)
        arguments |= self._batch(x.shape[0], cache, page_table, kv_lens, cu_q_lens)
        specs: Any = P(self.data), arguments["cache"][1]
        return self._run(
            _summed_layer, arguments, LayerResult(*specs), options | {"axis": self.heads}
        )

    def project_out(
        self, latents: Any, weights: Weights, layer: Any = None, **options: Any
    ) -> Array:
        """Its only collective is the sum over `heads`."""
        check_has_output(weights)
        checks.array("latents", latents)
        arguments = self._by_head(latents=latents) | {
            "weights": (weights, self.specs(weights)),
            "layer": (host_layer_of(weights, None, layer), P()),
        }
        return self._run(_summed_output, arguments, P(self.data), options | {"axis": self.heads})

    def copy_pages(self, cache: Cache, sources: Any, targets: Any, **options: Any) -> Cache:
        """Each share has an equal part of the pairs, and copies within its own pages."""
        sources, targets = host_pages(sources, targets, self._share_of(cache).num_pages)
        specs = self.specs(cache)
        arguments = {"cache": (cache, specs)} | self._rows(sources=sources, targets=targets)
        return self._run(copy_pages, arguments, specs, options)

    def load_layers(
        self,
        path_or_hub_id: str | os.PathLike[str],
        layers: Iterable[int] | None = None,
        **options: Any,
    ) -> Weights:
        """`load_layers` with `parallel=self`."""
        from mla_jax.checkpoint.stack import load_layers  # That module imports this one.

        return load_layers(path_or_hub_id, layers, self, **options)

    def _size(self, axis: Axis) -> int:
        return math.prod(self.mesh.shape[name] for name in _names(axis))

    def _divide(self, subject: str, count: int, unit: str, axis: Axis) -> int:
        if count % (size := self._size(axis)):
            found = f"{subject} {count} {unit}".strip()
            raise ValueError(f"{found}, expected a multiple of the {size} devices along {axis!r}")
        return count // size

    def _rows(self, **arrays: Any) -> dict[str, _Split]:
        for name, array in arrays.items():
            if array is not None:
                checks.array(name, array)
                self._divide(f"{name} has", array.shape[0] if array.ndim else 1, "rows", self.data)
        return {name: (array, P(self.data)) for name, array in arrays.items()}

    def _by_head(self, **arrays: Any) -> dict[str, _Split]:
        self._rows(**arrays)
        for name, array in arrays.items():
            if array is not None:
                checks.array(name, array, tokens=None, heads=None, width=None)
                self._divide(f"{name} has", array.shape[1], "heads", self.heads)
        return {name: (array, P(self.data, self.heads)) for name, array in arrays.items()}

    def _cache(self, cache: Cache, options: dict[str, Any]) -> dict[str, _Split]:
        check_cache(cache)
        layer = host_layer(options.pop("layer", None), cache.num_layers)
        return {"cache": (cache, self.specs(cache)), "layer": (layer, P())}

    def _model(self, weights: Weights, cache: Any, options: dict[str, Any]) -> dict[str, _Split]:
        check_weights(weights)
        return {
            "weights": (weights, self.specs(weights)),
            "cache": (cache, None if cache is None else self.specs(cache)),
            "layer": (host_layer_of(weights, cache, options.pop("layer", None)), P()),
        }

    def _front(
        self, x: Any, weights: Weights, cos: Any, sin: Any, cache: Any, slots: Any, options: Any
    ) -> dict[str, _Split]:
        check_paired(cache, slots)
        slots = None if cache is None else host_slots(slots, self._share_of(cache))
        return self._rows(x=x, cos=cos, sin=sin, slots=slots) | self._model(weights, cache, options)

    def _share_of(self, cache: Cache) -> Cache:
        """One device's, as shapes."""
        check_cache(cache)

        def share(array: Array, spec: P) -> Any:
            shape = jax.NamedSharding(self.mesh, spec).shard_shape(array.shape)
            return jax.ShapeDtypeStruct(shape, array.dtype)

        return jax.tree.map(share, cache, self.specs(cache))

    def _batch(
        self, tokens: int, cache: Cache, page_table: Any, kv_lens: Any, cu_q_lens: Any
    ) -> dict[str, _Split]:
        shares, share = self._size(self.data), self._share_of(cache)
        return self._rows(
            **host_batch(tokens // shares, share, page_table, kv_lens, cu_q_lens, shares)
        )

    def _place(self, value: Any, specs: Any) -> Any:
        return jax.device_put(value, jax.tree.map(lambda s: jax.NamedSharding(self.mesh, s), specs))

    def _run(
        self,
        op: Any,
        arguments: dict[str, _Split],
        out_specs: Any,
        options: Any,
        donate: bool = True,
    ) -> Any:
        given = {name: pair for name, pair in arguments.items() if pair[0] is not None}
        for name in given.keys() & _DONATED:
            checks.alive(name, given[name][0])
        values, specs = ({name: pair[i] for name, pair in given.items()} for i in range(2))
        values = self._place(values, specs)
        caches = {name: values.pop(name) for name in _DONATED if donate and name in values}
        fixed = options | dict.fromkeys(arguments.keys() - given.keys())
        leaves, tree = jax.tree.flatten((specs, out_specs))
        return _mapped(
            caches, values, self.mesh, op, (tuple(leaves), tree), frozenset(fixed.items())
        )


@functools.partial(jax.jit, donate_argnums=0, static_argnums=(2, 3, 4, 5))
def _mapped(
    caches: Any, operands: Any, mesh: Any, op: Callable[..., Any], specs: Any, fixed: Any
) -> Any:
    in_specs, out_specs = jax.tree.unflatten(specs[1], specs[0])
    # The interpreters cannot track which values vary over the mesh.
    return jax.shard_map(
        lambda arguments: op(**arguments, **dict(fixed)),
        mesh=mesh,
        in_specs=(in_specs,),
        out_specs=out_specs,
        check_vma=not dict(fixed).get("interpret"),
    )(caches | operands)


def _summed_layer(axis: Axis, **arguments: Any) -> LayerResult:
    result = attention_layer(**arguments)
    return dataclasses.replace(result, out=lax.psum(result.out, _names(axis)))


def _summed_output(axis: Axis, **arguments: Any) -> Array:
    return lax.psum(project_out(**arguments), _names(axis))


def _names(axis: Any) -> tuple[Any, ...]:
    return axis if isinstance(axis, tuple) else () if axis is None else (axis,)
