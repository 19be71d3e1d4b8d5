"""A layer's sizes and constants, under Hugging Face's field names."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

from mla_jax.models.rope_scaling import RopeScaling, is_from_asdict
from mla_jax.runtime import checks

RopeOrder = Literal["halves", "pairs"]
V4 = "deepseek_v4"
# These model types attend to a selection of the keys, of this size unless the config says.
_INDEX_TOPK = {"deepseek_v32": 2048, "glm_moe_dsa": 2048}
# An indexer is that of its model type, or else V3.2's, unless the config says.
_V32_INDEXER = {
    "index_n_heads": 64,
    "index_head_dim": 128,
    "indexer_rope_interleave": False,
    "indexer_type": "full",
}
_INDEXERS = {
    "glm_moe_dsa": _V32_INDEXER | {"index_n_heads": 32, "indexer_rope_interleave": True},
    V4: _V32_INDEXER | {"indexer_rope_interleave": True},
}
# A V4 layer of this ratio pools two groups into each entry, and selects among its entries.
SELECTING_RATIO = 4
_V4_FLASH = {"compress_ratio": 0, "sliding_window": 128, "o_groups": 8, "o_lora_rank": 1024}
_V4_FLASH_TOPK = 512
# How the V2/V3 family's other models differ from V3. V4 has none of this.
_SWITCHES = (
    "qk_latent_layernorm",
    "mla_use_nope",
    "mla_scale_q_lora",
    "mla_scale_kv_lora",
    "fused_q_gate",
    "learnable_sink",
    "indexer_rope_last",
)
_OPTIONS = (*_SWITCHES, "input_size", "output_gate", "index_kpool", "indexer_norm_eps")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """One attention layer. Start from `preset`, or give the fields yourself.

    The V2/V3 family sets `kv_lora_rank`, `qk_nope_head_dim` and `v_head_dim`.
    `model_type="deepseek_v4"` sets `head_dim` in their place, and has the last four fields.
    `model_type` also gives V3.2 and GLM-5 their indexers, and otherwise changes nothing: for
    another model's options, start from `load_config`.

    `dataclasses.asdict(config)` is fit for JSON, and `Config(**fields)` takes it back.
    """

    model_type: str = "deepseek_v3"
    hidden_size: int
    num_attention_heads: int
    q_lora_rank: int | None
    qk_rope_head_dim: int  # 0 for a model without RoPE
    kv_lora_rank: int | None = None
    qk_nope_head_dim: int | None = None
    v_head_dim: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6  # the input norm's
    # This is for the norms inside attention. transformers uses 1e-6; vLLM and SGLang use the above.
    latent_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    # LongRoPE gives every token `short_factor`, which ends at the trained context, or else this.
    use_long_factor: bool = False
    rope_interleave: bool = True  # whether the checkpoint pairs channels (0, 1), (2, 3), ...
    # This is the order in q and the cache: by default "pairs" for V4, else "halves".
    rope_order: RopeOrder | None = None
    index_topk: int | None = None  # the keys that a sparse model selects; 2,048 for V3.2 and GLM-5
    # These describe its indexer, and are None in a model without one.
    index_n_heads: int | None = None
    index_head_dim: int | None = None
    indexer_rope_interleave: bool | None = None
    indexer_type: Literal["full", "shared"] | None = None  # whether it selects, or is given that
    indexer_rope_last: bool = False  # whether its last channels turn, and not its first
    indexer_norm_eps: float = 1e-6  # that of its keys' LayerNorm
    # With this it scores pools of that many keys, and also selects the pool that is not yet full.
    index_kpool: int | None = None
    input_size: int | None = None  # x's channels, if they are not `hidden_size`, as in EAGLE-3
    qk_latent_layernorm: bool = True  # whether the two latents are normed
    mla_use_nope: bool = False  # The rope channels are there, but do not turn.
    # Each multiplies by sqrt(hidden_size / rank): q, as a part of `softmax_scale`, and the latent.
    mla_scale_q_lora: bool = False
    mla_scale_kv_lora: bool = False
    # sigmoid(g_proj(x)) multiplies what `o_proj` takes, with one value for each of these.
    output_gate: Literal["head", "channel"] | None = None
    # `q_b_proj` takes the q latent both normed and raw, and gives each head's q and then its gate.
    fused_q_gate: bool = False
    learnable_sink: bool = False  # whether each head's softmax has one more score, from `sinks`
    compress_ratio: int | None = None  # the tokens of an entry: 4, 128, or 0 for only a window
    sliding_window: int | None = None  # the latest tokens that a token sees, with itself
    o_groups: int | None = None  # groups of heads in the output projection
    o_lora_rank: int | None = None  # what each group is projected to

    def __post_init__(self) -> None:
        required = ["hidden_size", "num_attention_heads"]
        if self.model_type == V4:
            required += ["q_lora_rank", "head_dim"]
        else:
            required += ["kv_lora_rank", "qk_nope_head_dim", "v_head_dim"]
            if self.q_lora_rank is not None:
                required.append("q_lora_rank")
        self._settle_v4()
        if self.index_topk is None:
            object.__setattr__(self, "index_topk", _INDEX_TOPK.get(self.model_type))
        optional = "index_topk", "index_kpool", "input_size"
        required += [name for name in optional if getattr(self, name) is not None]
        for name in required:
            object.__setattr__(self, name, checks.count(name, getattr(self, name)))
        rope = checks.count("qk_rope_head_dim", self.qk_rope_head_dim, may_be_zero=True)
        object.__setattr__(self, "qk_rope_head_dim", rope)
        for name in ("rms_norm_eps", "latent_norm_eps", "indexer_norm_eps", "rope_theta"):
            object.__setattr__(self, name, checks.positive(name, getattr(self, name)))
        if isinstance(self.rope_scaling, Mapping) and is_from_asdict(self.rope_scaling):
            object.__setattr__(self, "rope_scaling", RopeScaling(**self.rope_scaling))
        if self.rope_order is None:
            object.__setattr__(self, "rope_order", "pairs" if self.model_type == V4 else "halves")
        checks.one_of("rope_order", self.rope_order, ("halves", "pairs"))
        self._check_rope()
        self._check_options()
        self._settle_indexer()

    def __repr__(self) -> str:
        row, scaling = row_widths(self), self.rope_scaling
        stretch = "" if scaling is None else f", {scaling.rope_type} x{scaling.factor:g}"
        rope = f"RoPE on {self.qk_rope_head_dim} in {self.rope_order}{stretch}"
        kind = f", ratio {self.compress_ratio}" if self.compress_ratio else ""
        return (
            f"Config({self.model_type}{kind}: hidden {self.hidden_size}, "
            f"q rank {self.q_lora_rank}, "
            f"{self.num_attention_heads} heads of {head_width(self)}; "
            f"{rope if self.qk_rope_head_dim and not self.mla_use_nope else 'no RoPE'}; "
            f"caches {list(row)} a token, {2 * sum(row):,} bytes in bfloat16)"
        )

    def _settle_v4(self) -> None:
        for name, default in _V4_FLASH.items():
            value = getattr(self, name)
            if self.model_type == V4:
                value = default if value is None else value
                object.__setattr__(self, name, checks.count(name, value, may_be_zero=default == 0))
            elif value is not None:
                raise ValueError(f"{name} is {value}, expected None in {self.model_type}")
        if self.model_type != V4:
            return
        if 0 < (self.compress_ratio or 0) < SELECTING_RATIO:
            raise ValueError(
                f"compress_ratio is {self.compress_ratio}, expected 0, or {SELECTING_RATIO} or "
                "more: V4.1's layers of ratios 1 and 2 are not supported"
            )
        if self.compress_ratio != SELECTING_RATIO:
            object.__setattr__(self, "index_topk", None)
        elif self.index_topk is None:
            object.__setattr__(self, "index_topk", _V4_FLASH_TOPK)

    def _settle_indexer(self) -> None:
        has_one = self.index_topk is not None and self.q_lora_rank
        for name, default in _INDEXERS.get(self.model_type, _V32_INDEXER).items():
            value = default if getattr(self, name) is None else getattr(self, name)
            object.__setattr__(self, name, value if has_one else None)
        if not has_one:
            object.__setattr__(self, "index_kpool", None)
            return
        if (self.index_topk or 0) % (self.index_kpool or 1):
            raise ValueError(
                f"index_topk is {self.index_topk}, expected a multiple of index_kpool="
                f"{self.index_kpool}"
            )
        if self.index_kpool and self.qk_rope_head_dim:
            raise ValueError(
                f"qk_rope_head_dim is {self.qk_rope_head_dim}, expected 0 with index_kpool: "
                "pooled keys have no one position"
            )
        for name in ("index_n_heads", "index_head_dim"):
            object.__setattr__(self, name, checks.count(name, getattr(self, name)))
        kinds = ("full",) if self.model_type == V4 else ("full", "shared")
        checks.one_of("indexer_type", self.indexer_type, kinds)
        checks.boolean("indexer_rope_interleave", self.indexer_rope_interleave)
        if (self.index_head_dim or 0) < self.qk_rope_head_dim:
            raise ValueError(
                f"index_head_dim is {self.index_head_dim}, expected at least the "
                f"qk_rope_head_dim={self.qk_rope_head_dim} channels that the indexer rotates"
            )

    def _check_options(self) -> None:
        for name in _SWITCHES:
            checks.boolean(name, getattr(self, name))
        checks.one_of("output_gate", self.output_gate, (None, "head", "channel"))
        for name in _OPTIONS if self.model_type == V4 else ():
            if (value := getattr(self, name)) != (default := getattr(Config, name)):
                raise ValueError(f"{name} is {value!r}, expected {default} in {V4}")
        if self.model_type == V4 and scales_q(self):
            raise ValueError(f"rope_scaling has llama_4_scaling_beta, expected none in {V4}")
        for option, needed in (
            ("mla_scale_q_lora", "q_lora_rank"),
            ("mla_scale_kv_lora", "qk_latent_layernorm"),
            ("fused_q_gate", "q_lora_rank"),
            ("fused_q_gate", "output_gate"),
        ):
            if getattr(self, option) and not getattr(self, needed):
                raise ValueError(f"{option} is True, but it needs {needed}, which is not set")

    def _check_rope(self) -> None:
        rope, scaling = self.qk_rope_head_dim, self.rope_scaling
        if rope % 2:
            raise ValueError(f"qk_rope_head_dim is {rope}, expected an even number")
        if self.model_type == V4 and rope > row_widths(self)[0]:
            raise ValueError(
                f"qk_rope_head_dim is {rope}, expected at most head_dim={self.head_dim}"
            )
        checks.boolean("use_long_factor", self.use_long_factor)
        if scaling is None:
            return
        checks.instance("rope_scaling", scaling, RopeScaling, "mla_jax.RopeScaling(...)")
        if self.mla_use_nope:
            raise ValueError(
                f"rope_scaling is {scaling.rope_type}, expected None with mla_use_nope"
            )
        for name in ("short_factor", "long_factor") if scaling.rope_type == "longrope" else ():
            if (found := len(getattr(scaling, name))) != rope // 2:
                raise ValueError(
                    f"{name} has {found} values, expected {rope // 2}, one for each pair"
                )

    @property
    def softmax_scale(self) -> float:
        """What attention multiplies its scores by, with YaRN's correction and any gain on q."""
        if self.model_type == V4:
            return head_width(self) ** -0.5
        stretch = 1 if self.rope_scaling is None else self.rope_scaling.softmax_multiplier
        if self.mla_scale_q_lora and self.q_lora_rank:
            stretch *= (self.hidden_size / self.q_lora_rank) ** 0.5
        return head_width(self) ** -0.5 * stretch

    @property
    def position_limit(self) -> int | None:
        """The most tokens of a sequence under LongRoPE's short list. None if RoPE sets no limit."""
        scaling = self.rope_scaling
        if scaling is None or scaling.rope_type != "longrope" or self.use_long_factor:
            return None
        has_one_list = scaling.short_factor == scaling.long_factor
        return None if has_one_list else scaling.original_max_position_embeddings


def head_width(config: Config) -> int:
    """The channels that the q projection gives each head, rope included."""
    if config.model_type == V4:
        assert config.head_dim is not None
        return config.head_dim
    assert config.qk_nope_head_dim is not None
    return config.qk_nope_head_dim + config.qk_rope_head_dim


def input_width(config: Config) -> int:
    return config.input_size or config.hidden_size


def gate_width(config: Config) -> int:
    """The values of each head's gate, or 0."""
    return {None: 0, "head": 1, "channel": config.v_head_dim or 0}[config.output_gate]


def scales_q(config: Config) -> bool:
    """Whether q has a factor that depends on its position."""
    return config.rope_scaling is not None and bool(config.rope_scaling.llama_4_scaling_beta)


def selection_width(config: Config) -> int:
    """The most keys that a token selects. A pool that is not yet full comes on top."""
    return (config.index_topk or 0) + (config.index_kpool or 1) - 1


def row_widths(config: Config) -> tuple[int, ...]:
    """The fields of a token's cached row: the latent and the rope key, or V4's single vector."""
    if config.model_type == V4:
        return (head_width(config),)
    assert config.kv_lora_rank is not None
    return config.kv_lora_rank, config.qk_rope_head_dim


def indexer_shape(config: Config) -> tuple[int, int] | None:
    """The heads of the layer's own indexer and their width, if it has one."""
    if config.indexer_type != "full":
        return None
    assert config.index_n_heads is not None and config.index_head_dim is not None
    return config.index_n_heads, config.index_head_dim


def with_overrides(config: Config, overrides: Mapping[str, object]) -> Config:
    """A caller's keywords have no static type, but `Config` checks their values."""
    return dataclasses.replace(config, **overrides)  # type: ignore[arg-type]


def check_config(config: object) -> None:
    checks.instance("config", config, Config, "mla_jax.preset or mla_jax.Config(...)")
