import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import v4_prefix_cache

import mla_jax as mla
from tests.support import SLOW
from tests.unit.checkpoint.test_v4 import save_model


def run(monkeypatch, capsys, *arguments):
    monkeypatch.setattr("sys.argv", ["example", *arguments])
    status, printed = v4_prefix_cache.main(), capsys.readouterr().out
    return status, printed, float(printed.split()[-1])


@pytest.fixture
def swaps(monkeypatch):
    """Rounding decides a near tie, so a token that is served again attends to its first selection.

    The list gains an item for each selected entry that the second serving would have swapped.
    """
    attention_layer, tokens, selections, swapped = mla.attention_layer, [], {}, []

    def on_the_first_selection(x, weights, cache, page_table, kv_lens, cu_q_lens, **options):
        batch, ratio = (page_table, kv_lens, cu_q_lens), weights.config.compress_ratio
        if (ratio, options["layer"]) == (0, 0):  # The model's random inputs identify its tokens.
            tokens[:] = [row.tobytes() for row in np.asarray(x)[: cu_q_lens[-1]]]
        result = attention_layer(x, weights, jax.tree.map(jnp.copy, cache), *batch, **options)
        if ratio != 4:
            return result
        indices, before = np.array(result.indices), len(swapped)
        for row, token in enumerate(tokens):
            first = selections.setdefault((options["layer"], token), indices[row].copy())
            swapped.extend(np.setdiff1d(indices[row], first))
            indices[row] = first
        if len(swapped) == before:
            return result
        return attention_layer(x, weights, cache, *batch, indices, **options)

    monkeypatch.setattr(mla, "attention_layer", on_the_first_selection)
    return swapped


@SLOW
def test_a_shared_prefix_and_a_recycled_window(monkeypatch, capsys, swaps):
    status, printed, error = run(monkeypatch, capsys)
    taken, held = map(int, re.search(r"took a page (\d+) times, and held (\d+)", printed).groups())
    assert status == 0 and error < 1e-4 and held < taken
    assert len(swaps) <= 2  # Of some 200,000 selected entries, only a near tie may differ.
    assert printed.count("entry pages [0, ") == 4


def test_it_fails_if_the_partly_filled_page_is_not_copied(monkeypatch, capsys, tmp_path):
    save_model(tmp_path, [128, 4])
    arguments = "--checkpoint", str(tmp_path), "--layers", "2"
    assert run(monkeypatch, capsys, *arguments)[0] == 0
    monkeypatch.setattr("mla_jax.copy_pages", lambda cache, *_: cache)
    assert run(monkeypatch, capsys, *arguments)[0] == 1
