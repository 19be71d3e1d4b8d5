"""`save_layers`. tests/unit/released has a folder of the first format."""

import json
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.checkpoint import save
from mla_jax.checkpoint.write_tensors import _unfolded
from tests.support import F32, ROOT, SLOW, SMALL_V3, assert_same_bytes, changed, sampled
from tests.unit.checkpoint import writing
from tests.unit.checkpoint.writing import save_layers as write_checkpoint
from tests.weights import FAMILIES, KINDS, assert_same_weights, float_arrays, stack, weights_of

IN_A_NEW_PROCESS = """
import pickle, sys, jax, mla_jax as mla
loaded = [jax.device_get(mla.load_layers(folder)) for folder in sys.argv[1:]]
sys.stdout.buffer.write(pickle.dumps(loaded))
"""


def two_layers(family, kind):
    return stack([weights_of(family, kind, seed) for seed in range(2)])


@sampled(len(KINDS), kind=KINDS, family=FAMILIES)
def test_they_come_back_to_the_byte(tmp_path, family, kind):
    mla.save_layers(tmp_path, weights := two_layers(family, kind))
    assert_same_weights(mla.load_layers(tmp_path), weights)


@pytest.mark.parametrize(
    "cases",
    [
        [("sparse", "int8")],
        pytest.param([(family, kind) for family in FAMILIES for kind in KINDS], marks=SLOW),
    ],
    ids=["one", "all"],
)
def test_and_so_they_do_in_a_new_process(tmp_path, cases):
    folders = [tmp_path / str(index) for index in range(len(cases))]
    for folder, case in zip(folders, cases, strict=True):
        mla.save_layers(folder, two_layers(*case))
    command = [sys.executable, "-c", IN_A_NEW_PROCESS, *folders]
    loaded = pickle.loads(
        subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    )
    for got, case in zip(loaded, cases, strict=True):
        assert_same_weights(got, two_layers(*case))


def rows_in_blocks(rng, shape):
    parts, _ = writing.fp8_blocks(rng, shape)
    scales = rng.uniform(1, 2, (shape[0], -(-shape[1] // 128))).astype(F32)
    return parts | {"weight_scale_inv": scales}, None


@pytest.mark.parametrize(
    ("encode", "fields"),
    [
        (writing.msmodelslim_static, {}),
        (writing.tensor_fp8, {}),
        (rows_in_blocks, {"quantization_config": {"weight_block_size": [1, 128]}}),
    ],
    ids=["msmodelslim", "one scale", "blocks of one row"],
)
def test_what_only_checkpoints_have(tmp_path, encode, fields):
    weights = mla.load_layer(write_checkpoint(tmp_path / "a", SMALL_V3, [encode], **fields), 0)
    mla.save_layers(tmp_path / "b", weights)
    assert_same_weights(mla.load_layer(tmp_path / "b", 0), weights)


def test_a_static_scale_always_unfolds():
    rng = np.random.default_rng(0)
    factors = np.exp(rng.uniform(-9, 1, (2, 10**6))).astype(F32)
    factors[0, ::2] = np.nextafter(
        1 / factors[1, ::2], F32.type(0)
    )  # Products near a power of two.
    product = factors[0] * factors[1]
    assert_same_bytes(_unfolded(product, factors[1]) * factors[1], product)


@pytest.mark.parametrize(
    "families", [("v4 window", "v4 ratio 4", "v4 ratio 128"), ("sparse", "sparse", "sparse")]
)
def test_stacks_of_several_kinds_share_a_folder(tmp_path, families):
    stacks = [two_layers(families[0], "fp8"), weights_of(families[1], "fp8_block")]
    stacks.append(two_layers(families[2], "fp8_block_w8a8"))
    mla.save_layers(tmp_path, stacks, layers=[0, 3, 1, 4, 2])
    assert_same_weights(mla.load_layers(tmp_path, [0, 3]), stacks[0])
    assert_same_weights(mla.load_layer(tmp_path, 1), stacks[1])
    assert_same_weights(mla.load_layers(tmp_path, [4, 2]), stacks[2])
    with pytest.raises(ValueError, match="layers of different kinds cannot share a stack"):
        mla.load_layers(tmp_path, [1, 2])


def test_the_loader_s_options_apply_as_to_any_checkpoint(tmp_path):
    """Packed weights under another `rope_order` would be wrong."""
    arrays = float_arrays(SMALL_V3, extras=True)
    mla.save_layers(tmp_path, mla.make_weights(SMALL_V3, **arrays))
    del arrays["input_layernorm"], arrays["input_layernorm_bias"]
    want = mla.make_weights(changed(SMALL_V3, rope_order="pairs"), quant="int8", **arrays)
    got = mla.load_layer(tmp_path, 0, quant="int8", rope_order="pairs", input_norm=False)
    assert_same_weights(got, want)


@pytest.mark.parametrize("function", ["os.fsync", "pathlib.Path.replace", "pathlib.Path.unlink"])
def test_a_crash_at_any_step_leaves_one_whole_save(tmp_path, monkeypatch, function):
    """Nothing is cleaned up after it, as when the process is killed."""
    old, new = two_layers("v3", "bfloat16"), two_layers("no q rank, in pairs", "float32")
    real = {"os.fsync": os.fsync, "pathlib.Path.replace": Path.replace}.get(function, Path.unlink)
    for steps in range(99):
        mla.save_layers(tmp_path, old)
        assert len(os.listdir(tmp_path)) == 4
        budget = iter(range(steps))

        def crashing(*arguments, budget=budget):
            if next(budget, None) is None:
                patch.setattr("shutil.rmtree", lambda *_, **__: None)
                raise KeyboardInterrupt
            return real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(function, crashing)
            try:
                mla.save_layers(tmp_path, new)
                break
            except KeyboardInterrupt:
                pass
        got = mla.load_layers(tmp_path)
        assert_same_weights(got, old if got.config == old.config else new)
    assert 3 <= steps < 98
    assert_same_weights(mla.load_layers(tmp_path), new)


def test_an_accelerator_s_arrays_are_sliced_there(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "_is_on_one_cpu", lambda array: False)
    weights, one = two_layers("v3", "fp8"), weights_of("v3", "fp8")
    mla.save_layers(tmp_path, [weights, one])
    assert_same_weights(mla.load_layers(tmp_path, [0, 1]), weights)
    assert_same_weights(mla.load_layer(tmp_path, 2), one)


def test_a_layer_is_freed_before_the_next_comes_to_the_host(tmp_path, monkeypatch):
    on_host, copies = save._on_host, []

    def watched(layer):
        assert not any(copy() is not None for copy in copies)
        weights = on_host(layer)
        copies.extend(map(weakref.ref, jax.tree.leaves(weights)))
        return weights

    monkeypatch.setattr(save, "_on_host", watched)
    mla.save_layers(tmp_path, weights := two_layers("v4 ratio 4", "int8"))
    assert len(copies) == 2 * len(jax.tree.leaves(weights))


def test_weights_that_could_not_be_loaded_replace_nothing(tmp_path):
    mla.save_layers(tmp_path, old := weights_of("v3", "int8"))
    files = sorted(os.listdir(tmp_path))
    broken = jax.tree.map(lambda array: array * np.nan if array.dtype == F32 else array, old)
    with pytest.raises(ValueError, match="weight_scale in .* holds NaN or Inf"):
        mla.save_layers(tmp_path, changed(broken, stored_scale=None))
    assert sorted(os.listdir(tmp_path)) == files
    assert_same_weights(mla.load_layer(tmp_path, 0), old)


def test_other_files_are_never_lost(tmp_path):
    weights = weights_of("v3", "int8")
    model = write_checkpoint(tmp_path / "model", SMALL_V3, [writing.plain])
    adapter, _ = writing.write_adapter(tmp_path / "adapter", SMALL_V3, ["o_proj"])
    for folder, message in ((model, "save_layers did not write"), (adapter, "would be applied")):
        before = {path: path.read_bytes() for path in folder.iterdir()}
        with pytest.raises(FileExistsError, match=message):
            mla.save_layers(folder, weights)
        assert {path: path.read_bytes() for path in folder.iterdir()} == before
    (model / "config.json").unlink()
    names = set(os.listdir(model))
    for _ in range(2):
        mla.save_layers(model, weights)
    assert names < set(os.listdir(model))
    assert len({path.stat().st_mode for path in model.iterdir()}) == 1
    assert_same_weights(mla.load_layer(model, 0), weights)


def edit_key(folder, **changes):
    fields = json.loads((folder / "config.json").read_text())
    fields["mla_jax"] |= changes
    (folder / "config.json").write_text(json.dumps(fields))


def test_a_later_version_s_folder_is_neither_read_nor_replaced(tmp_path):
    mla.save_layers(tmp_path, weights := weights_of("v3", "int8"))
    edit_key(tmp_path, format_version=2)
    for call in (mla.load_layers, lambda folder: mla.save_layers(folder, weights)):
        with pytest.raises(ValueError, match="format_version is 2, expected at most 1"):
            call(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(layers=[]), "mla_jax.layers is list, expected a list of 1"),
        (dict(layers=[3]), "mla_jax.layers holds 3"),
        (dict(layers=[dict(config=dict(gate=True))]), r"has \['gate'\], expected only fields"),
        (dict(projections={"model.layers.0.self_attn.o_proj": dict(inputs=1)}), "inputs of model"),
    ],
)
def test_a_damaged_key(tmp_path, changes, message):
    mla.save_layers(tmp_path, weights_of("v3", "int8"))
    edit_key(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        mla.load_layers(tmp_path)


def test_bad_arguments_write_nothing(tmp_path):
    folder, weights = tmp_path / "new", weights_of("v3", "int8")
    for arguments, error, message in [
        ((None, weights), TypeError, "folder must be a path, got None"),
        ((folder, weights.to_arrays()), TypeError, "weights must be a Weights"),
        ((folder, []), ValueError, r"model types \[\], expected one"),
        ((folder, [weights, weights_of("v4 window", "int8")]), ValueError, "expected one"),
        ((folder, [weights] * 2, [0, 2]), ValueError, r"is \[0, 2\], expected each of 0 to 1 once"),
        ((folder, weights, 0), TypeError, "layers must be numbers"),
        ((folder, jax.eval_shape(lambda: weights)), TypeError, "weights are traced"),
    ]:
        with pytest.raises(error, match=message):
            mla.save_layers(*arguments)
    assert not folder.exists()
