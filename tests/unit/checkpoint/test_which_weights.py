"""Of a folder's files, those that transformers reads. The parity tests check that against it."""

import json

import pytest

import mla_jax as mla
from tests.support import SMALL_V3, assert_same_bytes
from tests.unit.checkpoint.writing import config_fields, layer_tensors, plain, save, save_tensors

FIELDS = config_fields(SMALL_V3)
OLD, (NEW, FLOATS) = layer_tensors(SMALL_V3, plain)[0], layer_tensors(SMALL_V3, plain, seed=1)


def test_a_single_file_beats_an_index(tmp_path):
    save_tensors(save(tmp_path, FIELDS, OLD, shards=2) / "model.safetensors", NEW)
    assert_same_bytes(mla.load_layer(tmp_path, 0), mla.make_weights(SMALL_V3, **FLOATS))


@pytest.mark.parametrize("name", ["tuned/new.safetensors", "tuned/new.safetensors.index.json"])
def test_the_file_that_the_config_names_beats_both(tmp_path, name):
    save(tmp_path, FIELDS | {"transformers_weights": name}, OLD)
    (tmp_path / "tuned").mkdir()
    save_tensors(tmp_path / "tuned/new.safetensors", NEW)
    index = {"weight_map": dict.fromkeys(NEW, "tuned/new.safetensors")}
    (tmp_path / "tuned/new.safetensors.index.json").write_text(json.dumps(index))
    assert_same_bytes(mla.load_layer(tmp_path, 0), mla.make_weights(SMALL_V3, **FLOATS))


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("gone.safetensors", FileNotFoundError, "is 'gone.safetensors' in .* no such file"),
        ("../new.safetensors", ValueError, "transformers_weights is .* inside the checkpoint"),
        ("{}/new.safetensors", ValueError, "transformers_weights is .* inside the checkpoint"),
        ("link.safetensors", ValueError, "is a link to .* inside the checkpoint"),
        ("adapter_model.bin", ValueError, r"is 'adapter_model.bin' .* expected a \*.safetensors"),
    ],
)
def test_a_named_file_that_cannot_be_read_has_no_stand_in(tmp_path, name, error, message):
    folder = save(tmp_path / "model", FIELDS | {"transformers_weights": name.format(tmp_path)}, OLD)
    save_tensors(tmp_path / "new.safetensors", NEW)
    (folder / "link.safetensors").symlink_to(tmp_path / "new.safetensors")
    with pytest.raises(error, match=message):
        mla.load_layer(folder, 0)
