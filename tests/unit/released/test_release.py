"""What the first release promised. The data beside this file came from it, and never changes."""

import ast
import base64
import dataclasses
import inspect
import json
import operator
import re
import zlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax import ascend  # noqa: F401
from tests.support import assert_same_bytes

HERE = Path(__file__).parent
CACHES = json.loads((HERE / "caches.json").read_text())
CONFIG = mla.preset("deepseek-v3", kv_lora_rank=32, qk_rope_head_dim=16)
# Every dtype holds these exactly, at a scale of 1/4.
LATENT = (np.arange(96, dtype=np.float32).reshape(3, 32) % 15 - 7) / 4
K_ROPE = (np.arange(48, dtype=np.float32).reshape(3, 16) % 13 - 6) / 2
SLOTS = [6, 1, 3]


def released_signature(text):
    text = re.sub(r"<class 'jax\.numpy\.(\w+)'>", r"jnp.\1", text)
    function = ast.parse(f"lambda {text[1:-1]}: None", mode="eval")
    return inspect.signature(eval(compile(function, "api.txt", "eval"), {"jnp": jnp}))


@pytest.mark.parametrize(
    "line", (HERE / "api.txt").read_text().splitlines(), ids=lambda line: line.split("(")[0]
)
def test_a_released_name_takes_its_released_arguments(line):
    name, arguments = re.fullmatch(r"(?:mla_jax\.)?([\w.]+)(.*)", line).groups()
    owner, _, member = name.rpartition(".")
    kind = getattr(mla, owner, None)
    if dataclasses.is_dataclass(kind) and member in [f.name for f in dataclasses.fields(kind)]:
        return
    found = operator.attrgetter(name)(mla)
    if not arguments:
        return
    then, now = released_signature(arguments).parameters, inspect.signature(found).parameters
    forwarded = {}
    if owner == "Parallel" and "options" in then:  # These went on to the function of that name.
        forwarded = inspect.signature(getattr(mla, member)).parameters
        assert list(now) == ["self", *forwarded]
    for position, old in enumerate(then.values()):
        if forwarded and old.kind in (old.VAR_POSITIONAL, old.VAR_KEYWORD):
            continue
        assert now[old.name].kind == old.kind
        assert old.kind != old.POSITIONAL_OR_KEYWORD or list(now)[position] == old.name
        # That default is now inferred, and is still "nd" wherever only "nd" fits.
        is_inferred = (name, old.name) == ("Parallel.reshape_and_cache", "layout")
        # This one still means False, but for the folders of `save_layers`, which came later.
        if not is_inferred and not ("load_layer" in name and old.name == "input_norm"):
            assert old.default in (old.empty, now[old.name].default)
    added = [new for new in now.values() if new.name not in then and new.name not in forwarded]
    assert all(new.default is not new.empty for new in added)


@pytest.mark.parametrize(
    "stored", CACHES, ids=lambda stored: f"{stored['layout']}-{stored['dtype']}"
)
def test_a_released_cache_reads_and_is_written_the_same(stored):
    arrays = [
        np.frombuffer(
            zlib.decompress(base64.b64decode(array["zlib_base64"])), jnp.dtype(array["dtype"])
        ).reshape(array["shape"])
        for array in stored["arrays"]
    ]
    options = dict(layout=stored["layout"], scale=0.25 if arrays[0].itemsize == 1 else None)
    latent, k_rope = mla.read_cache(mla.wrap_cache(CONFIG, *arrays, **options), SLOTS)
    np.testing.assert_array_equal(latent.astype(np.float32), LATENT)
    np.testing.assert_array_equal(k_rope.astype(np.float32), K_ROPE)
    empty = mla.init_cache(CONFIG, 2, 4, stored["dtype"], **options)
    assert_same_bytes(mla.write_cache(empty, LATENT, K_ROPE, SLOTS).arrays, arrays)
