"""`plain_attention`'s values and gradients, against transformers and PyTorch's autograd."""

import jax
import numpy as np
import torch

import mla_jax as mla
from tests.integration.parity import models
from tests.support import normal, sampled, token_errors

TOKENS = 40
SPARSE = dict(index_topk=16, index_n_heads=32)
MODELS = ["deepseek_v3", "glm_moe_dsa", "glm4_moe_lite", "axk2"]
MODELS += [kind for kind in models.ABSORBED | models.OTHERS if kind not in MODELS]
OUR_NAMES = {"gate_proj": "g_proj", "q_gate_proj": "q_b_proj"}


def assert_near(got, want, name):
    want = want.detach().numpy()
    assert np.linalg.norm(got - want) < 1e-4 * np.linalg.norm(want), name


@sampled(4, model_type=MODELS)
def test_values_and_gradients(tmp_path, model_type):
    is_sparse = "index_topk" in (models.ABSORBED | models.OTHERS)[model_type]
    model = models.build(model_type, **SPARSE if is_sparse else {})
    model.save_pretrained(tmp_path)
    layer, module = next(iter(models.mla_modules(model.requires_grad_(True)).items()))
    seen = models.record_mla(model, TOKENS)[layer]
    direction, parameters = (
        normal(TOKENS, models.HIDDEN, dtype="float32"),
        dict(module.named_parameters()),
    )
    their_x, *theirs = torch.autograd.grad(
        seen["out"][0],
        [seen["x"], *parameters.values()],
        torch.tensor(direction),
        allow_unused=True,
    )

    def loss(x, weights):
        result = mla.plain_attention(x, weights)
        return (result.out * direction).sum(), result

    weights, x = mla.load_layer(tmp_path, layer), seen["x"][0].detach().numpy()
    (our_x, ours), result = jax.grad(loss, (0, 1), has_aux=True)(x, weights)
    assert token_errors(result.out, seen["out"][0].detach().numpy()).max() < 1e-4
    assert_near(result.probabilities, seen["probabilities"][0], "probabilities")
    assert_near(our_x, their_x[0], "x")
    arrays = ours.to_arrays()
    for name, want in zip(parameters, theirs, strict=True):
        own = name.removesuffix(".weight").replace(".", "_")
        got = arrays.pop(OUR_NAMES.get(own, own))
        if want is None:  # A selection has no gradient.
            assert name.startswith("indexer") and not got.any()
        else:
            assert_near(got, want, name)
    assert not arrays


def test_a_gradient_also_passes_through_make_weights(tmp_path):
    models.build("deepseek_v3").save_pretrained(tmp_path)
    weights, x = mla.load_layer(tmp_path, 0), normal(8, models.HIDDEN, dtype="float32")

    def loss(weights):
        return (mla.plain_attention(x, weights).out ** 2).sum()

    got = jax.grad(lambda own: loss(mla.make_weights(weights.config, **own)))(weights.to_arrays())
    for name, want in jax.grad(loss)(weights).to_arrays().items():
        np.testing.assert_allclose(got[name], want, atol=1e-4)
