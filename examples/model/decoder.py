"""A whole model of the DeepSeek V2/V3 family: mla_jax's attention, and the rest in plain JAX.

One step runs in one `shard_map`. Along "model", devices share the heads and each MLP's inner
channels. Along "data", they share the sequences and the cache's pages.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.typing import DTypeLike

import mla_jax as mla

from model.parameters import (
    Blocks,
    Experts,
    Fields,
    Loader,
    Parameters,
    check_architecture,
    find_places,
    group_layers,
)

PAGE_SIZE = 128


class Batch(NamedTuple):
    """One step, with every array's first axis split along "data"."""

    tokens: np.ndarray
    page_table: np.ndarray
    kv_lens: np.ndarray
    cu_q_lens: np.ndarray
    wanted: np.ndarray  # the rows that need logits, counted within their share


class Scales(NamedTuple):
    embedding: float = 1
    residual: float = 1
    logits: float = 1


Caches = list[mla.Cache]  # one for each stack of attention weights
Carry = tuple[Array, mla.Cache, Array | None]  # hidden states, a cache and the selection
Layer = tuple[Array, Blocks]  # its index in its stack, and its other parameters
Forward = Callable[[Parameters, Caches, Batch], tuple[Array, Caches]]


def whole_prompt(tokens: np.ndarray, shares: int = 1) -> Batch:
    """One sequence from its start, in pages from 0 on, with logits for all but its last token.

    Each share of the "data" axis gets a copy.
    """
    length, pages = len(tokens), -(-len(tokens) // PAGE_SIZE)
    description = np.arange(pages)[None], np.array([length]), np.array([[0, length]])
    batch = Batch(tokens, *description, wanted=np.arange(length - 1))
    return Batch(*(np.concatenate([part] * shares) for part in batch))


class Decoder:
    def __init__(
        self,
        source: str,
        parallel: mla.Parallel,
        dtype: str = "bfloat16",
        quant: str | None = None,
        longest: int = 0,
        attend: Callable[..., mla.LayerResult] = mla.attention_layer,
    ) -> None:
        """`source` is a folder or hub id. `quant` applies to attention, and the rest is `dtype`.

        If a sequence of `longest` tokens needs LongRoPE's long factors, every token gets them, as
        in vLLM: cached keys cannot change theirs. `attend` takes the place of the attention layer.
        """
        self.parallel, self.dtype, self.attend = parallel, jnp.dtype(dtype), attend
        self.checkpoint = mla.CheckpointReader(source)
        self.fields = self.checkpoint.fields
        check_architecture(self.fields)
        self.rope_limit = self.checkpoint.config(0).position_limit
        overrides = {}
        if self.rope_limit is not None and longest > self.rope_limit:
            self.rope_limit, overrides = None, {"use_long_factor": True}
        self.groups = group_layers(self.checkpoint)
        loader = Loader(self.checkpoint, parallel.mesh, self.dtype)
        attention = [
            parallel.load_layers(
                source, layers, quant=quant, dtype=dtype, input_norm=True, **overrides
            )
            for layers in self.groups
        ]
        self.config, self.places = attention[0].config, find_places(self.groups)
        if self.config.indexer_type == "shared":
            raise ValueError("layer 0 shares a selection, but has no full layer before it")
        self.parameters = loader.load(attention, self.places)
        self._jitted_logits = self._over_mesh(self._logits)
        self._jitted_layer_inputs = self._over_mesh(self._layer_inputs)

    def init_cache(
        self,
        num_pages: int,
        dtype: DTypeLike,
        scale: float | np.ndarray | None = None,
        page_size: int = PAGE_SIZE,
        layout: str | None = None,
    ) -> Caches:
        """`scale` has one value, or one for each layer."""
        caches = []
        for weights, layers in zip(self.parameters.attention, self.groups, strict=True):
            own = scale if np.ndim(scale) == 0 else np.asarray(scale)[layers]
            caches.append(
                self.parallel.init_cache(
                    weights.config,
                    num_pages,
                    page_size,
                    dtype,
                    layout=layout,
                    scale=own,
                    num_layers=len(layers),
                )
            )
        return caches

    def step(self, cache: Caches, batch: Batch) -> tuple[Array, Caches]:
        """float32 logits for `batch.wanted`, and the cache, which is donated."""
        return self._jitted_logits(self.parameters, cache, batch)

    def layer_inputs(self, cache: Caches, batch: Batch) -> tuple[Array, Caches]:
        """The same step, for the hidden states that enter each layer: `[T, layers, hidden]`."""
        return self._jitted_layer_inputs(self.parameters, cache, batch)

    def _over_mesh(self, forward: Forward) -> Forward:
        def step(parameters: Parameters, cache: Caches, batch: Batch) -> tuple[Array, Caches]:
            specs = jax.tree.map(lambda array: array.sharding.spec, self.parameters)
            cache_specs = list(map(self.parallel.specs, cache))
            return jax.shard_map(
                forward,
                mesh=self.parallel.mesh,
                in_specs=(specs, cache_specs, P("data")),
                out_specs=(P("data"), cache_specs),
            )(parameters, cache, batch)

        return jax.jit(step, donate_argnums=1)

    def _logits(self, parameters: Parameters, cache: Caches, batch: Batch) -> tuple[Array, Caches]:
        hidden, cache, _ = self._run_layers(parameters, cache, batch)
        hidden = rms_norm(hidden[batch.wanted], parameters.norm, self.fields)
        head = parameters.embedding if parameters.head is None else parameters.head
        return _dot(hidden, head.T, jnp.float32) * _scales(self.fields).logits, cache

    def _layer_inputs(
        self, parameters: Parameters, cache: Caches, batch: Batch
    ) -> tuple[Array, Caches]:
        _, cache, inputs = self._run_layers(parameters, cache, batch)
        return inputs.swapaxes(0, 1), cache

    def _run_layers(
        self, parameters: Parameters, cache: Caches, batch: Batch
    ) -> tuple[Array, Caches, Array]:
        """The last hidden states, the cache, and each layer's input, which XLA drops if unused."""
        scales = _scales(self.fields)

        def layer(
            weights: mla.Weights, prepared: mla.PreparedBatch, carry: Carry, own: Layer
        ) -> tuple[Carry, Array]:
            (x, cache, selection), (index, block) = carry, own
            # The op indexes the stacked weights and cache itself, so neither is sliced out.
            result = self.attend(x, weights, cache, batch=prepared, layer=index)
            hidden = x + lax.psum(result.out, "model") * scales.residual
            update = feed_forward(rms_norm(hidden, block.norm, self.fields), block, self.fields)
            hidden += lax.psum(update, "model") * scales.residual
            return (hidden, result.cache, None if selection is None else result.indices), x

        hidden, first, inputs = parameters.embedding[batch.tokens] * scales.embedding, 0, []
        cache, selection = list(cache), None
        if len(cache) > 1:  # Layers pass their selection on. The first overwrites this one.
            selection = jnp.repeat(batch.tokens[:, None], self.config.index_topk, 1).astype(
                jnp.int32
            )
        description = batch.page_table, batch.kv_lens, batch.cu_q_lens
        prepared = mla.prepare_batch(hidden, parameters.attention[0], cache[0], *description)
        for blocks in parameters.runs:
            stack, start = self.places[first]
            weights, own = parameters.attention[stack], prepared
            if weights.config.indexer_type == "shared":
                own = mla.prepare_batch(hidden, weights, cache[stack], batch=own, indices=selection)
            indices = jnp.arange(start, start + len(blocks.norm))
            (hidden, cache[stack], selection), of_run = lax.scan(
                functools.partial(layer, weights, own),
                (hidden, cache[stack], selection),
                (indices, blocks),
            )
            inputs.append(of_run)
            first += len(indices)
        return hidden, cache, jnp.concatenate(inputs)


def rms_norm(x: Array, gamma: Array, fields: Fields) -> Array:
    wide = x.astype(jnp.float32)
    power = jnp.mean(wide * wide, axis=-1, keepdims=True)
    return (wide * lax.rsqrt(power + fields["rms_norm_eps"]) * gamma).astype(x.dtype)


def feed_forward(x: Array, block: Blocks, fields: Fields) -> Array:
    """This device's term of one layer's MLP, or of its shared and routed experts."""
    terms = []
    if (mlp := block.mlp) is not None:
        terms.append(_dot(jax.nn.silu(_dot(x, mlp.gate.T)) * _dot(x, mlp.up.T), mlp.down))
    if block.experts is not None:
        terms.append(_routed_experts(x, block.experts, fields))
    return functools.reduce(jnp.add, terms)


def _dot(x: Array, matrix: Array, dtype: DTypeLike | None = None) -> Array:
    return jnp.matmul(x, matrix, precision=_precision(x), preferred_element_type=dtype)


def _precision(x: Array) -> lax.Precision:
    """Accelerators would multiply float32 in fewer bits by default."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT


def _routed_experts(x: Array, experts: Experts, fields: Fields) -> Array:
    """Sorts the (token, expert) pairs by expert, so that each expert multiplies only its own."""
    chosen, weights = _route(x, experts, fields)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=len(experts.router))
    dot = functools.partial(lax.ragged_dot, group_sizes=sizes, precision=_precision(x))
    rows, (gate, up, down) = x[order // chosen.shape[1]], experts.mlps
    outputs = dot(jax.nn.silu(dot(rows, gate.mT)) * dot(rows, up.mT), down)
    by_token = outputs[jnp.argsort(order)].reshape(*chosen.shape, -1)
    return (by_token * weights[..., None]).sum(axis=1).astype(x.dtype)


def _route(x: Array, experts: Experts, fields: Fields) -> tuple[Array, Array]:
    """Each token's experts and their weights. Only the best groups of experts may be chosen."""
    logits = _dot(x.astype(jnp.float32), experts.router.T)
    is_v2 = experts.choice_bias is None
    if experts.choice_bias is None:
        scores = ranks = jax.nn.softmax(logits)
    else:
        scores = jax.nn.sigmoid(logits)
        ranks = scores + experts.choice_bias
    if fields.get("topk_method") != "greedy" and fields["n_group"] > 1:
        groups = ranks.reshape(len(x), fields["n_group"], -1)
        merits = lax.top_k(groups, 1 if is_v2 else 2)[0].sum(axis=-1)
        best = lax.top_k(merits, fields["topk_group"])[1]
        is_open = jax.nn.one_hot(best, fields["n_group"], dtype=bool).any(axis=1)
        ranks = jnp.where(is_open[..., None], groups, -jnp.inf).reshape(ranks.shape)
    chosen = lax.top_k(ranks, fields["num_experts_per_tok"])[1]
    weights = jnp.take_along_axis(scores, chosen, axis=1)
    if fields.get("norm_topk_prob"):
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return chosen, weights * fields["routed_scaling_factor"]


def _scales(fields: Fields) -> Scales:
    """Only MiniCPM3 has any."""
    if fields["model_type"] != "minicpm3":
        return Scales()
    return Scales(
        embedding=fields["scale_emb"],
        residual=fields["scale_depth"] / fields["num_hidden_layers"] ** 0.5,
        logits=fields["dim_model_base"] / fields["hidden_size"],
    )
