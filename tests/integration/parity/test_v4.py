"""V4's three kinds of layer against transformers: past the window, long groups and the top k."""

import itertools

import jax
import numpy as np
import pytest
import torch

import mla_jax as mla
from tests import reference
from tests.integration.parity import models
from tests.support import F32, INTERPRETED, SLOW, normal, on_host, token_errors
from tests.v4 import poisoned

TOKENS, PAGE_SIZE, KINDS = 420, 8, {"window": 0, "ratio 4": 1, "ratio 128": 2}
MODEL = dict(
    num_hidden_layers=3,
    layer_types=[
        "sliding_attention",
        "compressed_sparse_attention",
        "heavily_compressed_attention",
    ],
    vocab_size=TOKENS,
    max_position_embeddings=512,
    # With few heads many keys score exactly 0, and transformers breaks ties in any order.
    index_n_heads=32,
    index_topk=16,
    head_dim=128,
    o_lora_rank=128,
)
TABLE = np.random.default_rng(0).permutation(28).reshape(2, 14)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = models.build("deepseek_v4", **MODEL), tmp_path_factory.mktemp("v4")
    model.save_pretrained(folder / "deepseek")
    model.save_pretrained(folder / "transformers", save_original_format=False)
    return model, folder


@pytest.fixture(scope="module", params=KINDS.values(), ids=KINDS)
def layer(request, saved):
    """Its weights, with what its attention saw, gave and selected."""
    model, folder = saved
    seen = {"weights": mla.load_layer(folder / "deepseek", request.param)}
    if request.param == KINDS["ratio 4"]:
        indexer = model.model.layers[request.param].self_attn.compressor.indexer
        indexer.register_forward_hook(lambda *call: seen.update(indices=call[-1]))
    return models.attention_call(model, request.param, list(range(TOKENS)), seen)


class Sequence:
    """It starts from a state full of NaN, and checks every result."""

    def __init__(self, layer, ring, **backend):
        self.layer, self.backend, self.entry_pages = layer, backend, TABLE[0]
        self.window_pages = np.resize(ring, 4)
        config = layer["weights"].config
        self.cache = poisoned(config, 28, PAGE_SIZE, F32, window_pages=6, layout="packed")

    def step(self, start, stop, rejected=0):
        """The last `rejected` rows are drafts of other tokens."""
        layer, count = self.layer, stop - start
        x = np.concatenate([layer["x"][start:stop], normal(rejected, models.HIDDEN, dtype=F32)])
        batch = [self.entry_pages], [stop + rejected], [0, len(x)]
        options = dict(window_table=[self.window_pages], **self.backend)
        got = mla.attention_layer(x, layer["weights"], self.cache, *batch, **options)
        self.cache = got.cache
        assert token_errors(got.out[:count], layer["out"][start:stop]).max() < 1e-4
        assert (got.indices is None) == ("indices" not in layer)
        if got.indices is not None:
            theirs = torch.as_tensor(layer["indices"])[0, start:stop].numpy()
            np.testing.assert_array_equal(np.sort(got.indices[:count]), np.sort(theirs))

    def steps(self, *cuts):
        for start, stop in itertools.pairwise(cuts):
            self.step(start, stop)


def test_one_prefill(layer):
    Sequence(layer, ring=[3, 1, 0, 2]).step(0, TOKENS)


def test_chunks_that_split_groups(layer):
    Sequence(layer, ring=[2, 0, 1]).steps(0, 2, 131, 133, 262, 391, TOKENS)


def test_decode_through_two_pages(layer):
    Sequence(layer, ring=[4, 1]).steps(*range(TOKENS + 1))


def test_after_rejected_drafts(layer):
    """Each step drafts the most that may be rejected, also over the ends of groups and pages."""
    sequence = Sequence(layer, ring=[4, 1, 2])
    sequence.step(0, 110)
    for start in range(110, 400, 3):
        sequence.step(start, start + 3, rejected=9)


def test_from_a_shared_prefix(layer):
    """The first sequence goes on with other tokens, and the second then reads the shared pages."""
    sequence, ratio = Sequence(layer, ring=[0, 1, 2, 3]), layer["weights"].config.compress_ratio
    sequence.step(0, 256, rejected=100)
    full = 256 // (ratio or 256) // PAGE_SIZE
    sequence.cache = mla.copy_pages(sequence.cache, [TABLE[0, full]], [TABLE[1, full]])
    sequence.entry_pages = np.concatenate([TABLE[0, :full], TABLE[1, full:]])
    sequence.window_pages = [-1, 1, 4, 5]
    sequence.steps(256, 257, TOKENS)


@SLOW
def test_the_tpu_kernels(layer):
    sequence = Sequence(layer, ring=[3, 1, 0, 2])
    sequence.step(0, 250)
    sequence.backend = INTERPRETED
    sequence.steps(250, 270, 271)


def test_the_reference(layer):
    weights, state = layer["weights"], on_host(Sequence(layer, ring=[0]).cache)
    indices = layer["indices"][0].numpy() if "indices" in layer else None
    batch = TABLE[:1], [TOKENS], [0, TOKENS], [[0, 1, 2, 3]]
    want = reference.v4_layer(layer["x"], weights, state, *batch, indices)
    assert token_errors(want.out, layer["out"]).max() < 1e-4


@pytest.mark.parametrize("number", KINDS.values(), ids=KINDS)
def test_both_naming_schemes_load_alike(saved, number):
    one, other = (mla.load_layer(saved[1] / name, number) for name in ("deepseek", "transformers"))
    assert one.output is not None and one.config == other.config
    jax.tree.map(np.testing.assert_array_equal, one, other)


def test_rope_in_halves(layer, saved):
    number = {0: 0, 4: 1, 128: 2}[layer["weights"].config.compress_ratio]
    weights = mla.load_layer(saved[1] / "deepseek", number, rope_order="halves")
    Sequence(layer | {"weights": weights}, ring=[0, 1, 2]).step(0, 300)
