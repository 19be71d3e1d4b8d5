"""A checkpoint's static int8, whose offset bears on the sums' range and on each shard's term."""

import pytest

import mla_jax as mla
from tests import reference
from tests.mesh.cases import CONFIG, parallel
from tests.support import F32, assert_close, changed, normal
from tests.unit.checkpoint.writing import config_fields, layer_tensors, msmodelslim_static, save


def write(folder, config):
    stored, _ = layer_tensors(config, msmodelslim_static)
    save(folder, config_fields(config) | {"num_hidden_layers": 1}, stored)


def test_a_stack_that_is_loaded_onto_a_mesh(tmp_path):
    write(tmp_path, CONFIG)
    ops, values = parallel(1, 4), normal(4, 8, 128, dtype=F32)
    got = ops.project_out(values, ops.load_layers(tmp_path), 0, absorbed=False)
    assert_close(got, reference.project_out(values, mla.load_layer(tmp_path, 0), absorbed=False))


def test_sums_that_could_overflow_are_refused(tmp_path):
    narrow = {"num_attention_heads": 1, "q_lora_rank": 2, "kv_lora_rank": 2, "v_head_dim": 2}
    write(tmp_path, changed(CONFIG, hidden_size=130_000, qk_rope_head_dim=2, **narrow))
    with pytest.raises(ValueError, match="q_a_proj.* at most 123361 .* input offset of -9"):
        mla.load_layer(tmp_path, 0)
