"""`autotune`, with the GPU's kernels."""

import pytest

import mla_jax as mla
from tests.batches import filled
from tests.support import INTERPRETED, normal, small_weights
from tests.unit.tuning.small_matmul import choice, forget, tune
from tests.unit.tuning.test_autotune import ONE_HEAD

pytestmark = pytest.mark.usefixtures("no_winners")


def test_a_gpu_s_nested_tiling_is_saved(times, few_candidates, tmp_path):
    arguments, gpu = (
        (normal(8, 128), mla.quantize(normal(64, 128), "int8")),
        {"implementation": "gpu", "interpret": True},
    )
    tuned = tune(*arguments, **gpu)
    tuned.save(tmp_path / "tuning.json")
    forget()
    assert mla.load_tuning(tmp_path / "tuning.json") == 1
    assert choice(*arguments, **gpu) == (tuned.contests[0].winner.tiling, True)
    assert not choice(*arguments, **INTERPRETED)[1]


def test_the_expanded_form_is_tuned(times, few_candidates):
    cache, batch = filled(ONE_HEAD, [(3, 5)], with_new=False)
    arguments = normal(3, 256), small_weights(ONE_HEAD, None), cache, *(b.tolist() for b in batch)
    options = {"form": "expanded", "implementation": "gpu", "interpret": True}
    tuned = mla.autotune(mla.attention_layer, *arguments, **options)
    assert "dropped" not in str(tuned)
    stages = mla.explain(mla.attention_layer, *arguments, **options).stages
    assert [stage.is_tuned for stage in stages if "attention" in stage.name] == [True]
