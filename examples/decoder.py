"""A whole model of the DeepSeek V2/V3 family: mla_jax's attention, and the rest in plain JAX.

One step runs in one `shard_map`. Along "model", devices share the heads and each MLP's inner
channels. Along "data", they share the sequences and the cache's pages.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax

import mla_jax as mla

# These are internal, and may change. They read every format of weights that load_layers does.
from mla_jax.checkpoint.convert import load_projection
from mla_jax.checkpoint.formats import read_projection
from mla_jax.checkpoint.load import Checkpoint
from mla_jax.checkpoint.modules import Module
from mla_jax.checkpoint.names import find_layer


class Mlp(NamedTuple):
    """Each is `[..., inner, hidden]`. The leading axes count layers, then experts."""

    gate: Array
    up: Array
    down: Array


class Experts(NamedTuple):
    router: Array  # [layers, experts, hidden]
    choice_bias: Array | None  # [layers, experts]; V2 has none
    mlps: Mlp


class Blocks(NamedTuple):
    """What follows attention, for a run of layers of one kind."""

    norm: Array
    mlp: Mlp | None  # This is the dense MLP, or the shared experts.
    experts: Experts | None


class Parameters(NamedTuple):
    embedding: Array
    attention: mla.Weights
    runs: list[Blocks]
    norm: Array
    head: Array | None  # None where it is tied to the embedding


class Batch(NamedTuple):
    """One step, with every array's first axis split along "data"."""

    tokens: np.ndarray
    page_table: np.ndarray
    kv_lens: np.ndarray
    cu_q_lens: np.ndarray
    wanted: np.ndarray  # the rows that need logits, counted within their share


def open_checkpoint(source: str) -> Checkpoint:
    return Checkpoint(source, quant=None, dtype=None, input_norm=False, revision=None, overrides={})


class Decoder:
    def __init__(
        self, source: str, parallel: mla.Parallel, dtype: str = "bfloat16", quant: str | None = None
    ) -> None:
        """`source` is a folder or hub id. `quant` applies to attention, and the rest is `dtype`."""
        self.parallel, self.dtype = parallel, jnp.dtype(dtype)
        self.checkpoint = open_checkpoint(source)
        self.fields = self.checkpoint.fields
        _check_architecture(self.fields, parallel.mesh.shape["model"])
        attention = parallel.load_layers(source, quant=quant, dtype=dtype, input_norm=True)
        self.config, self.num_layers = attention.config, len(self.checkpoint.all_layers())
        self.parameters = _Loader(self.checkpoint, parallel.mesh, self.dtype).load(attention)

    def init_cache(self, num_pages: int, page_size: int, dtype: Any, scale: Any) -> mla.Cache:
        return self.parallel.init_cache(
            self.config, num_pages, page_size, dtype, scale=scale, num_layers=self.num_layers
        )

    def step(self, cache: mla.Cache, batch: Batch) -> tuple[Array, mla.Cache]:
        """float32 logits for `batch.wanted`, and the cache, which is donated."""
        return self._step(self.parameters, cache, batch)

    @functools.cached_property
    def _step(self) -> Callable[..., tuple[Array, mla.Cache]]:
        specs = jax.tree.map(lambda array: array.sharding.spec, self.parameters)

        def step(parameters: Parameters, cache: mla.Cache, batch: Batch) -> tuple[Array, mla.Cache]:
            cache_specs = self.parallel.specs(cache)
            return jax.shard_map(
                self._forward,
                mesh=self.parallel.mesh,
                in_specs=(specs, cache_specs, P("data")),
                out_specs=(P("data"), cache_specs),
            )(parameters, cache, batch)

        return jax.jit(step, donate_argnums=1)

    def _forward(
        self, parameters: Parameters, cache: mla.Cache, batch: Batch
    ) -> tuple[Array, mla.Cache]:
        embedding_scale, residual_scale, logit_scale = _scales(self.fields)
        description = batch.page_table, batch.kv_lens, batch.cu_q_lens

        def layer(carry: tuple[Array, mla.Cache], inputs: tuple[Array, Blocks]) -> tuple[Any, None]:
            (hidden, cache), (index, block) = carry, inputs
            # The op indexes the stacked weights and cache itself, so neither is sliced out.
            result = mla.attention_layer(
                hidden, parameters.attention, cache, *description, layer=index
            )
            hidden += lax.psum(result.out, "model") * residual_scale
            update = feed_forward(rms_norm(hidden, block.norm, self.fields), block, self.fields)
            return (hidden + lax.psum(update, "model") * residual_scale, result.cache), None

        hidden, first = parameters.embedding[batch.tokens] * embedding_scale, 0
        for blocks in parameters.runs:
            indices = jnp.arange(first, first + len(blocks.norm))
            (hidden, cache), _ = lax.scan(layer, (hidden, cache), (indices, blocks))
            first += len(indices)
        hidden = rms_norm(hidden[batch.wanted], parameters.norm, self.fields)
        head = parameters.embedding if parameters.head is None else parameters.head
        return _dot(hidden, head.T, jnp.float32) * logit_scale, cache


def rms_norm(x: Array, gamma: Array, fields: dict[str, Any]) -> Array:
    wide = x.astype(jnp.float32)
    power = jnp.mean(wide * wide, axis=-1, keepdims=True)
    return (wide * lax.rsqrt(power + fields["rms_norm_eps"]) * gamma).astype(x.dtype)


def feed_forward(x: Array, block: Blocks, fields: dict[str, Any]) -> Array:
    """This device's term of one layer's MLP, or of its shared and routed experts."""
    terms = []
    if (mlp := block.mlp) is not None:
        terms.append(_dot(jax.nn.silu(_dot(x, mlp.gate.T)) * _dot(x, mlp.up.T), mlp.down))
    if block.experts is not None:
        terms.append(_routed_experts(x, block.experts, fields))
    return functools.reduce(jnp.add, terms)


def _dot(x: Array, matrix: Array, dtype: Any = None) -> Array:
    return jnp.matmul(x, matrix, precision=_precision(x), preferred_element_type=dtype)


def _precision(x: Array) -> lax.Precision:
    """Accelerators would multiply float32 in fewer bits by default."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT


def _routed_experts(x: Array, experts: Experts, fields: dict[str, Any]) -> Array:
    """Sorts the (token, expert) pairs by expert, so that each expert multiplies only its own."""
    chosen, weights = _route(x, experts, fields)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=len(experts.router))
    dot = functools.partial(lax.ragged_dot, group_sizes=sizes, precision=_precision(x))
    rows, (gate, up, down) = x[order // chosen.shape[1]], experts.mlps
    outputs = dot(jax.nn.silu(dot(rows, gate.mT)) * dot(rows, up.mT), down)
    by_token = outputs[jnp.argsort(order)].reshape(*chosen.shape, -1)
    return (by_token * weights[..., None]).sum(axis=1).astype(x.dtype)


def _route(x: Array, experts: Experts, fields: dict[str, Any]) -> tuple[Array, Array]:
    """Each token's experts and their weights. Only the best groups of experts may be chosen."""
    logits = _dot(x.astype(jnp.float32), experts.router.T)
    is_v2 = experts.choice_bias is None
    if experts.choice_bias is None:
        scores = ranks = jax.nn.softmax(logits)
    else:
        scores = jax.nn.sigmoid(logits)
        ranks = scores + experts.choice_bias
    if fields.get("n_group", 1) > 1 and not (is_v2 and fields["topk_method"] == "greedy"):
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


def _scales(fields: dict[str, Any]) -> tuple[float, float, float]:
    """MiniCPM3 scales its embeddings, its residual branches and its logits."""
    if fields["model_type"] != "minicpm3":
        return 1, 1, 1
    residual = fields["scale_depth"] / fields["num_hidden_layers"] ** 0.5
    return fields["scale_emb"], residual, fields["dim_model_base"] / fields["hidden_size"]


def _check_architecture(fields: dict[str, Any], devices: int) -> None:
    """Refuses what would otherwise run, and be wrong."""
    if fields.get("model_type") == "deepseek_v4":
        raise ValueError("model_type is 'deepseek_v4', expected a model of the V2/V3 family")
    is_v2 = fields.get("model_type") == "deepseek_v2"
    expected: dict[str, tuple[Any, ...]] = {
        "hidden_act": ("silu",),
        "scoring_func": ("softmax",) if is_v2 else ("sigmoid",),
        "topk_method": ("greedy", "group_limited_greedy") if is_v2 else ("noaux_tc",),
        # DeepSeek's code and transformers disagree about a V2 that normalises.
        "norm_topk_prob": (False,) if is_v2 else (True, False),
    }
    for key, options in expected.items():
        if fields.get(key, options[0]) not in options:
            raise ValueError(f"config.json has {key}={fields[key]!r}, expected one of {options}")
    required = ["vocab_size", "rms_norm_eps", "intermediate_size"]
    if fields.get("n_routed_experts"):
        required += ["moe_intermediate_size", "num_experts_per_tok", "routed_scaling_factor"]
        required += ["topk_method"] if is_v2 else ["norm_topk_prob"]
    if fields.get("model_type") == "minicpm3":
        required += ["scale_emb", "scale_depth", "dim_model_base"]
    for key in required:
        if key not in fields:
            raise ValueError(f"config.json has no {key}, and models differ in its default")
    for key in ("intermediate_size", "moe_intermediate_size"):
        if fields.get(key, 0) % devices:
            raise ValueError(f"{key} is {fields[key]}, expected a multiple of {devices} devices")


class _Loader:
    """Reads what is not attention. Quantised MLPs are widened to `dtype`."""

    def __init__(self, checkpoint: Checkpoint, mesh: jax.sharding.Mesh, dtype: np.dtype) -> None:
        self.checkpoint, self.mesh, self.dtype = checkpoint, mesh, dtype
        self.fields, self.tensors = checkpoint.fields, checkpoint.tensors
        self.hidden = self.fields["hidden_size"]

    def load(self, attention: mla.Weights) -> Parameters:
        files, numbers = self.checkpoint.files, self.checkpoint.all_layers()
        layers = [find_layer(self.tensors, number, files).layer for number in numbers]
        model = layers[0].removesuffix("layers.0.")
        head, vocabulary = model.removesuffix("model.") + "lm_head", self.fields["vocab_size"]
        is_tied = self.fields.get("tie_word_embeddings", False)
        runs = itertools.groupby(layers, lambda layer: f"{layer}mlp.gate.weight" in self.tensors)
        return Parameters(
            embedding=self._whole(self._matrix(f"{model}embed_tokens", vocabulary, self.hidden)),
            attention=attention,
            runs=[self._blocks(list(run), has_experts) for has_experts, run in runs],
            norm=self._whole(self._floats(f"{model}norm", "weight", self.hidden)),
            head=None if is_tied else self._whole(self._matrix(head, vocabulary, self.hidden)),
        )

    def _blocks(self, layers: list[str], has_experts: bool) -> Blocks:
        def stacked(module: str, part: str, *shape: int) -> Array:
            return self._whole(np.stack([self._floats(at + module, part, *shape) for at in layers]))

        norm = stacked("post_attention_layernorm", "weight", self.hidden)
        if not has_experts:
            dense = self._mlps([f"{at}mlp" for at in layers], self.fields["intermediate_size"])
            return Blocks(norm, dense, None)
        count, inner = self.fields["n_routed_experts"], self.fields["moe_intermediate_size"]
        bias = shared = None
        if self.fields["model_type"] != "deepseek_v2":
            bias = stacked("mlp.gate", "e_score_correction_bias", count)
        if shares := self.fields.get("n_shared_experts"):
            shared = self._mlps([f"{at}mlp.shared_experts" for at in layers], inner * shares)
        routed = self._mlps(
            [[f"{at}mlp.experts.{i}" for i in range(count)] for at in layers], inner
        )
        router = stacked("mlp.gate", "weight", count, self.hidden)
        return Blocks(norm, shared, Experts(router, bias, routed))

    def _mlps(self, modules: Sequence[Any], inner: int) -> Mlp:
        """Stacked in the shape of `modules`. The host holds one device's share at a time."""
        names = np.array(modules)
        sharding = jax.NamedSharding(self.mesh, P(*[None] * names.ndim, "model"))

        def read(name: str) -> np.ndarray:
            if name.endswith("down_proj"):
                return self._matrix(name, self.hidden, inner).T
            return self._matrix(name, inner, self.hidden)

        def share(part: str, index: Any) -> np.ndarray:
            rows = [read(f"{name}.{part}")[index[-2]].copy() for name in names.flat]
            return np.stack(rows).reshape(*names.shape, -1, self.hidden)

        shape = *names.shape, inner, self.hidden
        return Mlp(
            *(
                jax.make_array_from_callback(shape, sharding, functools.partial(share, part))
                for part in ("gate_proj", "up_proj", "down_proj")
            )
        )

    def _matrix(self, name: str, fan_out: int, fan_in: int) -> np.ndarray:
        module = Module(self.tensors, name, (fan_out, fan_in))
        stored = read_projection(module, self.checkpoint.scheme)
        projection = load_projection(stored, "float", self.dtype)
        if projection.bias is not None and projection.bias.any():
            raise ValueError(f"{name} has a bias, expected none")
        return np.asarray(projection.weight)

    def _floats(self, module: str, part: str, *shape: int) -> np.ndarray:
        return Module(self.tensors, module, shape).floats(part, shape)

    def _whole(self, array: np.ndarray) -> Array:
        return jax.device_put(array, jax.NamedSharding(self.mesh, P()))
