"""The file of winners: saving, loading, and what is stale or corrupt."""

import json
import warnings

import pytest

import mla_jax as mla
from mla_jax.tuning import files
from tests.support import INTERPRETED
from tests.unit.tuning.small_matmul import DEFAULT, OTHER, choice, forget, matmul, tune

pytestmark = pytest.mark.usefixtures("no_winners")


@pytest.fixture
def saved(times, stand_in, tmp_path):
    """A file with one winner, which is not in use."""
    times[OTHER], path = 0.5, tmp_path / "tuning.json"
    tune(**INTERPRETED).save(path)
    forget()
    return path


def test_a_file_gathers_winners(saved, monkeypatch):
    saved.chmod(0o640)
    link = saved.with_name("link.json")
    link.symlink_to(saved)
    second = tune(*matmul(tokens=7), **INTERPRETED)
    second.save(str(link))
    second.save(link)
    with monkeypatch.context() as patch:
        patch.setattr(mla, "__version__", "0.0.1")
        second.save(saved)
    assert len(json.loads(saved.read_text())["entries"]) == 3
    assert saved.stat().st_mode & 0o777 == 0o640 and len(list(saved.parent.iterdir())) == 2
    forget()
    with warnings.catch_warnings(action="error"):
        assert mla.load_tuning(saved) == 2
    assert choice(**INTERPRETED) == choice(*matmul(tokens=7), **INTERPRETED) == (OTHER, True)


def test_a_stale_or_corrupt_file_is_ignored(saved):
    good = saved.read_text()
    document = json.loads(good)
    (entry,) = document["entries"]

    def with_entry(**fields):
        return json.dumps(document | {"entries": [entry | fields]})

    for content, cause in [
        ("", "not JSON"),
        (good[:-20], "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("\udcff", "not JSON"),
        ("[1]", "not a tuning file"),
        (json.dumps(document | {"version": 2}), "its format has version 2, not 1"),
        (json.dumps(document | {"entries": 3}), "no list of entries"),
        (json.dumps(document | {"entries": [3]}), "entry 0 .* it is 3, expected an object"),
        (json.dumps(document | {"entries": [{}]}), "it has no stage"),
        (with_entry(prefers_xla="no"), "its prefers_xla is 'no', expected a bool"),
        (with_entry(tiling=None), "neither a tiling nor XLA"),
        (with_entry(mla_jax="0.0.1"), "tuned with mla_jax 0.0.1, not"),
        (with_entry(jax="0.4.0"), "tuned with jax 0.4.0, not"),
    ]:
        saved.write_text(content, errors="surrogateescape")
        with pytest.warns(UserWarning, match=cause):
            assert mla.load_tuning(saved) == 0
    assert choice(**INTERPRETED) == (DEFAULT, False)

    for fields in {"block_n": 192}, {"block_n": 128.0}, {"no_such_field": 1}:
        saved.write_text(with_entry(tiling=entry["tiling"] | fields))
        mla.load_tuning(saved)
        with pytest.warns(UserWarning, match="not among the candidates that pass"):
            assert choice(**INTERPRETED) == (DEFAULT, False)

    saved.write_text(json.dumps(document | {"entries": [None, entry]}))
    with pytest.warns(UserWarning, match="entry 0"):
        assert mla.load_tuning(saved) == 1
    assert choice(**INTERPRETED) == (OTHER, True)


def test_a_changed_kernel_changes_the_version(monkeypatch, tmp_path):
    monkeypatch.setattr(files.resources, "files", lambda package: tmp_path)
    (tmp_path / "op").mkdir()
    digests = []
    for name, text in ("tpu.py", "a = 1"), ("tpu.pyc", "compiled"), ("tpu.py", "a = 2"):
        (tmp_path / "op" / name).write_text(text)
        digests.append(files._source_digest.__wrapped__())
    assert digests[0] == digests[1] != digests[2]


def test_saving_harms_no_file(monkeypatch, tmp_path):
    tuned, path = tune(), tmp_path / "config.json"
    for content in '{"hidden_size": 1}', "notes", '{"format": "mla_jax tuning", "version": 2}':
        path.write_text(content)
        with pytest.raises(ValueError, match="expected a new file or one of tunings"):
            tuned.save(path)
        assert path.read_text() == content
    with pytest.raises(ValueError, match="expected a regular file"):
        tuned.save(tmp_path)
    with pytest.raises(TypeError, match="path is None"):
        tuned.save(None)
    for use in tuned.save, mla.load_tuning:
        with pytest.raises(FileNotFoundError, match="no_such"):
            use(tmp_path / "no_such" / "tuning.json")

    path.write_text(content := '{"format": "mla_jax tuning", "version": 1, "entries": []}')

    def fill_the_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(files.os, "fsync", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        tuned.save(path)
    assert path.read_text() == content and list(tmp_path.iterdir()) == [path]
