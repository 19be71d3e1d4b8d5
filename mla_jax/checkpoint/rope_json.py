"""RoPE's settings in config.json, in either of their spellings."""

from mla_jax.checkpoint.fields import Fields, count, section
from mla_jax.models.rope_scaling import SCALING_FIELDS, RopeScaling
from mla_jax.runtime import checks

_ROPE_TYPES = {
    "default": None,
    "yarn": "yarn",
    "deepseek_yarn": "yarn",
    "longrope": "longrope",
    "su": "longrope",
    "linear": "linear",
    "llama3": "llama3",
}


def rope_section(fields: Fields, key: str) -> Fields:
    """A null `truncate` stays, to be refused: transformers reads it as false, and not as absent."""
    rope = section(fields, key)
    return {"truncate": None} | rope if "truncate" in (fields.get(key) or {}) else rope


def flat_rope(fields: Fields) -> Fields:
    """The newer spelling, under whatever the older one sets."""
    newer, older = rope_section(fields, "rope_parameters"), rope_section(fields, "rope_scaling")
    for rope in (newer, older):
        if "type" in rope:
            rope.setdefault("rope_type", rope.pop("type"))
    return newer | older


def rope_fields(fields: Fields, rope: Fields, *, scales_q: bool = False) -> Fields:
    """`rope_theta`, which is None if the file has none, and any `rope_scaling`."""
    theta = rope.pop("rope_theta", fields.get("rope_theta"))
    if isinstance(theta, bool):
        raise ValueError(f"rope_theta is {theta}, expected a positive number")
    kind = rope.pop("rope_type", rope.pop("type", None))
    if kind is None and "factor" in rope:
        raise ValueError("rope_scaling has a factor, but no type or rope_type")
    checks.one_of("the RoPE type (rope_type)", kind, (None, *_ROPE_TYPES))
    takes_beta = scales_q and _ROPE_TYPES.get(kind) is not None
    known = SCALING_FIELDS if takes_beta else SCALING_FIELDS - {"llama_4_scaling_beta"}
    if unknown := sorted(rope.keys() - known):
        raise ValueError(f"the RoPE settings have the unknown keys {unknown}")
    if _ROPE_TYPES.get(kind) is None:
        return {"rope_theta": theta}
    for name in ("short_factor", "long_factor"):
        if not isinstance(rope.get(name, []), list | tuple):
            raise ValueError(f"{name} is {checks.describe(rope[name])}, expected a list")
    key = "original_max_position_embeddings"
    if kind != "linear" or key in rope:
        rope[key] = count(rope | fields, key, fields.get("max_position_embeddings"))
    if "factor" not in rope:
        if kind in ("linear", "llama3"):
            raise ValueError(f"the RoPE settings have no factor, expected one for {kind}")
        rope["factor"] = count(fields, "max_position_embeddings") / rope[key]
    # A beta of 0 means the default.
    given = {name: value for name, value in rope.items() if value or "beta" not in name}
    given["rope_type"] = _ROPE_TYPES[kind]
    return {"rope_theta": theta, "rope_scaling": RopeScaling(**given)}
