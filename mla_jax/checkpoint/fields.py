"""Checked values from a JSON object, in which a null means that the key is absent."""

from typing import Any

from mla_jax.runtime import checks

Fields = dict[str, Any]


def without_nulls(fields: Fields) -> Fields:
    return {key: value for key, value in fields.items() if value is not None}


def section(fields: Fields, key: str) -> Fields:
    """A nested object without its nulls; empty if it is absent or null."""
    if (found := fields.get(key)) is None:
        return {}
    if not isinstance(found, dict):
        raise ValueError(f"{key} is {checks.describe(found)}, expected an object")
    return without_nulls(found)


def flag(fields: Fields, key: str, default: bool) -> bool:
    if (found := fields.get(key, default)) not in (True, False):
        raise ValueError(f"{key} is {checks.describe(found)}, expected true or false")
    return bool(found)


def count(
    fields: Fields, key: str, default: int | None = None, *, may_be_zero: bool = False
) -> int:
    found = fields.get(key, default)
    if found is None:
        raise ValueError(f"{key} is missing or null, expected a positive integer")
    # Some editors and serialisers write 4096 as 4096.0.
    whole = int(found) if isinstance(found, float) and found % 1 == 0 else found
    return checks.count(key, whole, may_be_zero=may_be_zero)
