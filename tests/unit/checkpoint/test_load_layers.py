import collections

import jax
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.checkpoint import checkpoint, stack
from pallas_kernels.common.records import nbytes
from tests.mesh.cases import CONFIG, parallel
from tests.support import BF16, SMALL_V4, assert_same_bytes
from tests.unit.checkpoint.writing import (
    FP8_SETTINGS,
    config_fields,
    fp8_blocks,
    layer_tensors,
    plain,
    save,
    save_layers,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four layers, and a draft layer after them."""
    fields = {"num_hidden_layers": 4, "num_nextn_predict_layers": 1}
    fields["quantization_config"] = FP8_SETTINGS
    return save_layers(tmp_path_factory.mktemp("model"), CONFIG, [fp8_blocks] * 5, **fields)


@pytest.fixture(params=["on the host", "on a device"])
def either_way_to_fill(request, monkeypatch):
    monkeypatch.setattr(stack, "_is_cpu", lambda _: request.param == "on the host")


def one_by_one(folder, numbers, **options):
    layers = [mla.load_layer(folder, number, **options) for number in numbers]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *layers)


def test_all_layers_from_one_opening_with_progress(folder, monkeypatch, capsys):
    want, opened, tensors = one_by_one(folder, range(4)), [], checkpoint.Tensors
    monkeypatch.setattr(checkpoint, "Tensors", lambda *args: opened.append(args) or tensors(*args))
    got = mla.load_layers(folder)
    assert_same_bytes(got, want)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert len(opened) == 1
    assert "4/4" in capsys.readouterr().err


def test_chosen_layers_with_options(folder, either_way_to_fill):
    options = dict(quant="int8", rope_order="pairs")
    got = mla.load_layers(folder, np.array([4, 1]), **options)
    assert_same_bytes(got, one_by_one(folder, [4, 1], **options))
    assert got.config.rope_order == "pairs"
    assert not got.value_up.committed


def test_each_device_holds_its_share_and_at_most_one_layer_more(
    folder, either_way_to_fill, monkeypatch
):
    ops, want, peaks = parallel(2, 4), one_by_one(folder, range(4)), collections.Counter()
    put = stack._Stack.put

    def held_by_device():
        buffers = {
            (shard.device, shard.data.unsafe_buffer_pointer(), shard.data.nbytes)
            for array in jax.live_arrays()
            for shard in array.addressable_shards
        }
        held = collections.Counter()
        for device, _, size in buffers:
            held[device] += size
        return held

    def measured_put(*arguments):
        peaks.update(held_by_device() - before - peaks)  # This keeps the larger count.
        put(*arguments)

    before = held_by_device()
    monkeypatch.setattr(stack._Stack, "put", measured_put)
    got = ops.load_layers(folder)
    share = nbytes([leaf.addressable_data(0) for leaf in jax.tree.leaves(got)])
    assert 0 < max(peaks.values()) <= share + nbytes(want) / 4
    assert share < nbytes(want) / 2
    assert_same_bytes(got, want)
    for leaf, spec in zip(jax.tree.leaves(got), jax.tree.leaves(ops.specs(got)), strict=True):
        assert leaf.sharding == jax.NamedSharding(ops.mesh, spec)


def test_the_cpu_adopts_a_stack_without_a_copy(folder, monkeypatch):
    buffers, allocate = [], stack.aligned_empty
    monkeypatch.setattr(
        stack, "aligned_empty", lambda *a: buffers.append(allocate(*a)) or buffers[-1]
    )
    leaves = jax.tree.leaves(mla.load_layers(folder))
    assert [a.unsafe_buffer_pointer() for a in leaves] == [b.ctypes.data for b in buffers]


def test_layers_in_different_formats_stack_only_when_converted(tmp_path):
    kinds = [plain, fp8_blocks, fp8_blocks, plain]
    save_layers(tmp_path, CONFIG, kinds, quantization_config=FP8_SETTINGS)
    message = r"(?s)layers \[0, 3\] have q_a_proj=float32.*layers \[1, 2\] have .*e4m3fn in blocks"
    with pytest.raises(ValueError, match=message):
        mla.load_layers(tmp_path)
    assert_same_bytes(mla.load_layers(tmp_path, [1, 2]), one_by_one(tmp_path, [1, 2]))
    options = dict(quant="float", dtype=BF16)
    got = mla.load_layers(tmp_path, **options)
    assert_same_bytes(got, one_by_one(tmp_path, range(4), **options))


def test_v4s_kinds_of_layer_are_listed(tmp_path):
    save_layers(tmp_path, SMALL_V4, [plain] * 3, compress_ratios=[0, 4, 0])
    message = r"(?s)layers \[0, 2\] have rope_theta=10000.*layers \[1\] have rope_theta=160000"
    with pytest.raises(ValueError, match=message):
        mla.load_layers(tmp_path)
    assert_same_bytes(mla.load_layers(tmp_path, [0, 2]), one_by_one(tmp_path, [0, 2]))


def test_a_missing_layer_is_found_before_any_is_loaded(tmp_path, monkeypatch):
    save(tmp_path, config_fields(CONFIG), layer_tensors(CONFIG, plain)[0])
    monkeypatch.delattr(checkpoint.Checkpoint, "load")
    with pytest.raises(ValueError, match="layer is 1, but .* has no tensor under model.layers.1"):
        mla.load_layers(tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda: {"layers": range(10**12)}, ValueError, "layer is 5, expected 0 to 4"),
        (lambda: {"layers": [0, -1]}, ValueError, "one of layers is -1"),
        (lambda: {"layers": []}, ValueError, "layers is empty"),
        (lambda: {"layers": 2}, TypeError, r"layers must be numbers, such as range\(4\), got 2"),
        (lambda: {"parallel": parallel(1, 2).mesh}, TypeError, "parallel must be a Parallel"),
        (lambda: {"parallel": parallel(1, 3)}, ValueError, "8 heads, .* the 3 devices"),
        (lambda: {"quantise": "int8"}, TypeError, "quantise"),
    ],
)
def test_bad_input(folder, options, error, message):
    with pytest.raises(error, match=message):
        mla.load_layers(folder, **options())
