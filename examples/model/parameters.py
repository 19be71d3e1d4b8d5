"""A whole model's parameters, and how those outside attention are read from its checkpoint."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, P

import mla_jax as mla

Fields = dict[str, Any]  # of config.json
MODEL_TYPES = (
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v32",
    "kimi_k2",
    "glm4_moe_lite",
    "glm_moe_dsa",
    "minicpm3",
    "youtu",
)
TIED_BY_DEFAULT = "minicpm3", "youtu"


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


class Place(NamedTuple):
    """Where a layer's attention weights and cache lie."""

    stack: int
    layer: int


class Parameters(NamedTuple):
    embedding: Array
    attention: list[mla.Weights]  # a stack for each kind of layer
    runs: list[Blocks]
    norm: Array
    head: Array | None  # None where it is tied to the embedding


def group_layers(checkpoint: mla.CheckpointReader) -> list[list[int]]:
    """The layers of each stack. In GLM-5.2, those that share a selection have no indexer."""
    groups: dict[str | None, list[int]] = {}
    for number in range(checkpoint.num_layers):
        groups.setdefault(checkpoint.config(number).indexer_type, []).append(number)
    return list(groups.values())


def find_places(groups: list[list[int]]) -> list[Place]:
    found = {n: Place(i, group.index(n)) for i, group in enumerate(groups) for n in group}
    return [found[number] for number in sorted(found)]


def check_architecture(fields: Fields) -> None:
    """Refuses what would otherwise run, and be wrong."""
    if (model_type := fields.get("model_type")) not in MODEL_TYPES:
        raise ValueError(
            f"model_type is {model_type!r}, expected one of {MODEL_TYPES}: this example has only "
            "DeepSeek-V3's kind of block around attention"
        )
    is_v2 = fields.get("model_type") == "deepseek_v2"
    expected: dict[str, tuple[str | bool, ...]] = {
        "hidden_act": ("silu",),
        "gated_attention": (False,),  # Instella-MoE says deepseek_v3, and has two residual streams.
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
        if fields.get("topk_method") != "greedy":
            required += ["n_group", "topk_group"]
    if fields.get("model_type") == "minicpm3":
        required += ["scale_emb", "scale_depth", "dim_model_base"]
    for key in required:
        if key not in fields:
            raise ValueError(f"config.json has no {key}, and models differ in its default")


class Loader:
    """Reads what is not attention. Quantised MLPs are widened to `dtype`."""

    def __init__(
        self, checkpoint: mla.CheckpointReader, mesh: jax.sharding.Mesh, dtype: np.dtype
    ) -> None:
        self.checkpoint, self.mesh, self.dtype = checkpoint, mesh, dtype
        self.fields = checkpoint.fields
        self.hidden = self.fields["hidden_size"]
        self.layers = [checkpoint.layer_prefix(number) for number in range(checkpoint.num_layers)]
        devices = mesh.shape["model"]
        # A dense model's config may still give a size for experts.
        for layer in self.layers:
            key = "moe_intermediate_size" if self._has_experts(layer) else "intermediate_size"
            if (size := self.fields.get(key, 0)) % devices:
                raise ValueError(f"{key} is {size}, expected a multiple of {devices} devices")

    def load(self, attention: list[mla.Weights], places: list[Place]) -> Parameters:
        model = self.layers[0].removesuffix("layers.0.")
        embedding, head = self._embedding_and_head(f"{model}embed_tokens")
        kinds = {
            layer: (self._has_experts(layer), place.stack)
            for layer, place in zip(self.layers, places, strict=True)
        }
        runs = itertools.groupby(self.layers, kinds.__getitem__)
        return Parameters(
            embedding=self._whole(embedding),
            attention=attention,
            runs=[self._blocks(list(run), has_experts) for (has_experts, _), run in runs],
            norm=self._whole(self.checkpoint.read_tensor(f"{model}norm.weight", (self.hidden,))),
            head=None if head is None else self._whole(head),
        )

    def _embedding_and_head(self, embedding: str) -> tuple[np.ndarray, np.ndarray | None]:
        """As in transformers, a tie only stands in for whichever of the two is not stored."""
        heads = filter(self._is_stored, ("language_model.lm_head", "lm_head"))
        names = [embedding, next(heads, "lm_head")]
        if self.fields.get("tie_word_embeddings", self.fields["model_type"] in TIED_BY_DEFAULT):
            names = list(filter(self._is_stored, names)) or names
        matrices = [self._matrix(name, self.fields["vocab_size"], self.hidden) for name in names]
        is_tied = len(matrices) == 1 or np.array_equal(*matrices)
        return matrices[0], None if is_tied else matrices[1]

    def _has_experts(self, layer: str) -> bool:
        return f"{layer}mlp.gate.weight" in self.checkpoint.names(f"{layer}mlp.gate.")

    def _is_stored(self, module: str) -> bool:
        return bool(self.checkpoint.names(f"{module}."))

    def _blocks(self, layers: list[str], has_experts: bool) -> Blocks:
        def stacked(name: str, *shape: int) -> Array:
            return self._whole(
                np.stack([self.checkpoint.read_tensor(at + name, shape) for at in layers])
            )

        norm = stacked("post_attention_layernorm.weight", self.hidden)
        if not has_experts:
            dense = self._mlps([f"{at}mlp" for at in layers], self.fields["intermediate_size"])
            return Blocks(norm, dense, None)
        if not self.fields.get("n_routed_experts"):
            raise ValueError(f"{layers[0]}mlp has experts, but n_routed_experts is not set")
        count, inner = self.fields["n_routed_experts"], self.fields["moe_intermediate_size"]
        bias = shared = None
        if self.fields["model_type"] != "deepseek_v2":
            bias = stacked("mlp.gate.e_score_correction_bias", count)
        if shares := self.fields.get("n_shared_experts"):
            shared = self._mlps([f"{at}mlp.shared_experts" for at in layers], inner * shares)
        elif self._is_stored(f"{layers[0]}mlp.shared_experts"):
            raise ValueError(f"{layers[0]}mlp has shared experts, but n_shared_experts is not set")
        routed = self._mlps(
            [[f"{at}mlp.experts.{i}" for i in range(count)] for at in layers], inner
        )
        router = stacked("mlp.gate.weight", count, self.hidden)
        return Blocks(norm, shared, Experts(router, bias, routed))

    def _mlps(self, modules: list[str] | list[list[str]], inner: int) -> Mlp:
        """Stacked in the shape of `modules`. The host holds one device's share at a time."""
        names = np.array(modules)
        sharding = jax.NamedSharding(self.mesh, P(*[None] * names.ndim, "model"))

        def read(name: str) -> np.ndarray:
            if name.endswith("down_proj"):
                return self._matrix(name, self.hidden, inner).T
            return self._matrix(name, inner, self.hidden)

        def share(part: str, index: tuple[slice, ...]) -> np.ndarray:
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
        weight, bias = self.checkpoint.read_projection(name, (fan_out, fan_in), self.dtype)
        if bias is not None and bias.any():
            raise ValueError(f"{name} has a bias, expected none")
        return weight

    def _whole(self, array: np.ndarray) -> Array:
        return jax.device_put(array, jax.NamedSharding(self.mesh, P()))
