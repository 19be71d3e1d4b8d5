"""Faults that the tests must notice. Each replaces one piece of the source."""

from typing import NamedTuple

GPU, TPU, CHECKPOINT = "tests/interpret/gpu", "tests/interpret/tpu", "tests/unit/checkpoint"


class Fault(NamedTuple):
    name: str
    path: str
    right: str
    wrong: str
    # Where to look, so that a run takes minutes. Slow tests do not count.
    folder: str
    tests: str  # as for pytest's -k


FAULTS = [
    Fault(
        "the GPU's merge reads one part too many",
        "pallas_kernels/paged_attention/gpu_merge.py",
        right="(group.start, group.end - 1)",
        wrong="(group.start, group.end)",
        folder=GPU,
        tests="test_attention.py",
    ),
    Fault(
        "expanded attention stores the next sequence's row",
        "pallas_kernels/expanded_attention/gpu_roles.py",
        right="(row < chunk.stop), values",
        wrong="(row <= chunk.stop), values",
        folder=GPU,
        tests="test_forms.py or over_two_pieces",
    ),
    Fault(
        "pooling does not rescale its sums when the maximum grows",
        "pallas_kernels/pool_groups/gpu.py",
        right="add_terms(state, terms)",
        wrong="add_terms(state._replace(row_max=jnp.maximum(state.row_max, terms[0][0])), terms)",
        folder=GPU,
        tests="test_compressor.py",
    ),
    Fault(
        "w8a8 takes the first input scale for a whole step",
        "pallas_kernels/gpu/gemm.py",
        right="slot.input_scales.at[i, rows]",
        wrong="slot.input_scales.at[0, rows]",
        folder=GPU,
        tests="block_inputs or w8a8",
    ),
    Fault(
        "the TPU's gather leaves its unused rows as they were",
        "pallas_kernels/paged_attention/tpu_gather.py",
        right="clear(buffer, chunk, keys - chunk * LANES)",
        wrong="clear(buffer, chunk, LANES)",
        folder=TPU,
        tests="test_selection.py",
    ),
    Fault(
        "a row whose largest value is exactly 448 gets twice the scale",
        "pallas_kernels/common/tile_math.py",
        right="else 0x7FFFFF - ",
        wrong="else 0x800000 - ",
        folder="tests/ops",
        tests="test_scaled_rows.py",
    ),
    Fault(
        "NVFP4's nibbles are swapped",
        "mla_jax/checkpoint/nvfp4.py",
        right="np.tile(_VALUES, 16), np.repeat(_VALUES, 16)",
        wrong="np.repeat(_VALUES, 16), np.tile(_VALUES, 16)",
        folder=CHECKPOINT,
        tests="nvfp4",
    ),
    Fault(
        "the loader takes the smaller of k_scale and v_scale",
        "mla_jax/checkpoint/kv_scale.py",
        right="max(scales.values()",
        wrong="min(scales.values()",
        folder=CHECKPOINT,
        tests="test_rest_of_a_layer.py",
    ),
    Fault(
        "V4's RoPE tables get YaRN's factor",
        "mla_jax/checkpoint/v4_json.py",
        right='{"attention_factor": 1.0}',
        wrong="{}",
        folder=CHECKPOINT,
        tests="test_config_json.py or test_v4.py",
    ),
    Fault(
        "the layers that share an indexer are off by one",
        "mla_jax/checkpoint/indexer_json.py",
        right="layer - offset + 1",
        wrong="layer - offset",
        folder=CHECKPOINT,
        tests="test_indexers.py",
    ),
    Fault(
        "the indexer's scores are stored past their group",
        "pallas_kernels/index_scores/gpu.py",
        right="i < segment.group.size",
        wrong="i <= segment.group.size",
        folder=GPU,
        tests="test_scores_do_not_depend",
    ),
    Fault(
        "top-k keeps one tie too many",
        "pallas_kernels/top_k/gpu.py",
        right="(ties < cut.ties)",
        wrong="(ties <= cut.ties)",
        folder=GPU,
        tests="test_top_k.py",
    ),
]
