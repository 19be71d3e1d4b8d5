"""V3.2 and GLM-5 against transformers, at five times `index_topk`."""

import numpy as np
import pytest
import torch

import mla_jax as mla
from tests.integration.parity import models
from tests.support import F32, INTERPRETED, SLOW, sampled, token_errors

TOKENS, PAGE_SIZE = 80, 8
# With few heads many keys score exactly 0, and transformers breaks ties in any order.
SPARSE = dict(index_topk=16, index_n_heads=32, num_hidden_layers=3)
MODELS = {
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE | dict(indexer_types=["full", "shared", "full"]),
}
CUTS = {"one prefill": [], "chunks": [7, 30, 31, 55], "decode": list(range(12, TOKENS))}


@pytest.fixture(scope="module", params=MODELS)
def recorded(request, tmp_path_factory):
    """Each layer's weights, with what its attention saw, gave and selected."""
    model, folder = (
        models.build(request.param, **MODELS[request.param]),
        tmp_path_factory.mktemp("m"),
    )
    model.save_pretrained(folder)
    layers = []
    for number, layer in enumerate(model.model.layers):
        seen = {"weights": mla.load_layer(folder, number)}
        if (indexer := layer.self_attn.indexer) is not None:
            indexer.register_forward_hook(lambda *call, seen=seen: seen.update(indices=call[-1]))
        layers.append(models.attention_call(model, number, list(range(TOKENS)), seen))
    return layers


def run(weights, x, cuts, indices, **backend):
    cache = mla.init_cache(weights.config, 12, PAGE_SIZE, F32, layout="packed")
    table, results = [np.random.default_rng(0).permutation(12)[:10]], []
    for start, stop in zip([0, *cuts], [*cuts, TOKENS], strict=True):
        given = None if indices is None else indices[start:stop]
        batch = table, [stop], [0, stop - start]
        results.append(mla.attention_layer(x[start:stop], weights, cache, *batch, given, **backend))
        cache = results[-1].cache
    return np.concatenate([r.out for r in results]), np.concatenate([r.indices for r in results])


def assert_layers_match(layers, cuts, **backend):
    indices = None
    for layer in layers:
        is_shared = layer["weights"].config.indexer_type == "shared"
        assert is_shared == ("indices" not in layer)
        given = indices if is_shared else None
        out, indices = run(layer["weights"], layer["x"], cuts, given, **backend)
        assert token_errors(out, layer["out"]).max() < 1e-4
        if not is_shared:
            theirs = torch.as_tensor(layer["indices"]).reshape(TOKENS, -1).numpy()
            np.testing.assert_array_equal(np.sort(indices), np.sort(theirs))


@sampled(2, way=["one prefill", "decode", "chunks"])
def test_float32(recorded, way):
    assert_layers_match(recorded, CUTS[way])


@SLOW
@pytest.mark.parametrize("recorded", ["glm_moe_dsa"], indirect=True)
def test_the_tpu_kernels(recorded):
    assert_layers_match(recorded[:2], [TOKENS - 1], **INTERPRETED)


def test_dense_attention_would_not_pass(recorded):
    layer = recorded[0]
    out, _ = run(layer["weights"], layer["x"], [], np.tile(np.arange(TOKENS), (TOKENS, 1)))
    errors = token_errors(out, layer["out"])
    assert errors[:16].max() < 1e-4 < 0.1 < np.median(errors[16:])
