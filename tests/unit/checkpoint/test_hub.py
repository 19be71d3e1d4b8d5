"""The real huggingface_hub client, against a hub on loopback."""

import hashlib
import http.server
import json
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, hf_api, hf_hub_download

import mla_jax as mla
from mla_jax.checkpoint.files import open_files
from tests.support import SMALL_V3, assert_same_bytes
from tests.unit.checkpoint.writing import (
    ATTENTION,
    channel_int8,
    config_fields,
    layer_tensors,
    plain,
    save,
    save_tensors,
    write_adapter,
)

COMMIT = "c0ffee" + "0" * 34
INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"


@pytest.fixture
def faults():
    """By a file's name, the status that the hub answers with, and its `X-Error-Code`.

    The name `*` stands for every request.
    """
    return {}


@pytest.fixture
def downloads(tmp_path, monkeypatch, faults):
    """Serves tmp_path/repo as owner/model, and lists the files that were fetched."""
    repo = save(tmp_path / "repo", config_fields(SMALL_V3), layer_tensors(SMALL_V3, plain)[0], 2)
    index = json.loads((repo / "model.safetensors.index.json").read_text())
    index["weight_map"]["model.layers.1.self_attn.o_proj.weight"] = "other-layer.safetensors"
    (repo / "model.safetensors.index.json").write_text(json.dumps(index))
    (repo / "other-layer.safetensors").write_text("never needed")
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path, is_known = repo / self.path.split("/")[-1], self.path.startswith("/owner/model/")
            data = path.read_bytes() if is_known and path.is_file() else b""
            if "/tree/" in self.path:
                listed = [dict(type="file", path=p.name, size=1, oid="0") for p in repo.iterdir()]
                data = json.dumps(listed).encode()
            absent = 404, "EntryNotFound" if is_known else "RepoNotFound"
            status, code = faults.get("*") or faults.get(path.name, (200, None) if data else absent)
            if status is None:  # The connection drops.
                return b""
            data = data if status == 200 else b""
            self.send_response(status)
            if code:
                self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            if data := self.do_HEAD():
                fetched.append(self.path.split("/resolve/")[-1])
                self.wfile.write(data)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)  # It lists the files.
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("time.sleep", lambda _: None)  # The client waits between its retries.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield fetched
        server.shutdown()


def test_only_the_layers_shards_are_downloaded(tmp_path, downloads, monkeypatch):
    want = mla.load_layer(tmp_path / "repo", 0)
    assert_same_bytes(mla.load_layer("owner/model", 0), want)
    assert downloads == [
        "main/config.json",
        f"{COMMIT}/model.safetensors.index.json",
        f"{COMMIT}/model-00001-of-00002.safetensors",
        f"{COMMIT}/model-00002-of-00002.safetensors",
    ]
    snapshot = tmp_path / "cache/models--owner--model/snapshots" / COMMIT
    assert (snapshot / "config.json").is_symlink()
    assert_same_bytes(mla.load_layer(snapshot, 0), want)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_bytes(mla.load_layer("owner/model", 0), want)


def test_a_reader_downloads_only_the_shard_of_what_it_reads(downloads):
    reader, name = mla.CheckpointReader("owner/model"), f"{ATTENTION}kv_a_layernorm.weight"
    want = layer_tensors(SMALL_V3, plain)[0][name]
    assert name in reader.names(ATTENTION)
    assert downloads == ["main/config.json", f"{COMMIT}/{INDEX}"]
    assert_same_bytes(reader.read_tensor(name, want.shape), want)
    assert len(downloads) == 3 and downloads[2].startswith(COMMIT)


def test_what_the_hub_lacks(tmp_path, downloads):
    with pytest.raises(FileNotFoundError, match="owner/other is not a folder, and the hub"):
        mla.load_layer("owner/other", 0)
    (tmp_path / "repo/model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="00002.safetensors, .* missing from the hub") as e:
        mla.load_layer("owner/model", 0)
    assert e.type is FileNotFoundError
    (tmp_path / "repo/config.json").unlink()
    with pytest.raises(FileNotFoundError, match="repository owner/model has no config.json"):
        mla.load_layer("owner/model", 0, revision="bare")


@pytest.mark.parametrize("name", ["config.json", INDEX, SHARD])
@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ((403, None), PermissionError, "refused {} .*HTTP 403"),
        ((401, "GatedRepo"), PermissionError, "refused {} .*HTTP 401"),
        ((429, None), ConnectionError, "unavailable for {} .*HTTP 429"),
        ((503, None), ConnectionError, "unavailable for {} .*HTTP 503"),
        ((None, None), ConnectionError, "could not be reached for {} .*disconnected"),
        ((404, "RevisionNotFound"), FileNotFoundError, "no such revision for {}"),
    ],
    ids=str,
)
def test_a_failure_keeps_its_cause(tmp_path, downloads, faults, name, fault, kind, message):
    faults[name] = fault
    with pytest.raises(kind, match=message.format(name)) as caught:
        mla.load_layer("owner/model", 0)
    assert caught.type is kind
    assert type(caught.value.__cause__).__module__.startswith(("huggingface_hub", "httpx"))
    faults.clear()
    assert_same_bytes(mla.load_layer("owner/model", 0), mla.load_layer(tmp_path / "repo", 0))


def test_offline_a_file_that_was_never_fetched_is_not_called_missing(downloads, monkeypatch):
    mla.load_layer("owner/model", 0)
    Path(hf_hub_download("owner/model", SHARD)).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConnectionError, match=f"offline .* {SHARD} of owner/model is not in its"):
        mla.load_layer("owner/model", 0)


def test_offline_a_single_file_needs_no_answer_about_an_index(tmp_path, downloads, monkeypatch):
    repo = save(
        tmp_path / "repo", config_fields(SMALL_V3), layer_tensors(SMALL_V3, channel_int8)[0]
    )
    (repo / INDEX).unlink()
    for name in ("config.json", "model.safetensors"):
        hf_hub_download("owner/model", name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_bytes(mla.load_layer("owner/model", 0), mla.load_layer(repo, 0))


def test_offline_the_hubs_earlier_word_on_an_optional_file_stands(downloads, monkeypatch):
    files = open_files("owner/model", None)
    assert files.find("generation_config.json") is None
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert files.find("generation_config.json") is None
    with pytest.raises(ConnectionError, match="tokenizer_config.json of owner/model is not in"):
        files.find("tokenizer_config.json")


def go_without_the_hub(how, monkeypatch, faults):
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail(f"slept for {seconds} s"))
    if how == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        faults["*"] = how, None


def as_msmodelslim_writes_it(repo):
    """Its own names, and a description that changes how the weights run."""
    for path in repo.glob("*.safetensors*"):
        path.unlink()
    stored = layer_tensors(SMALL_V3, channel_int8)[0]
    stored[f"{ATTENTION}q_b_proj.weight_offset"] = 0 * stored[f"{ATTENTION}q_b_proj.weight_scale"]
    save_tensors(repo / "quant_model_weight_w8a16.safetensors", stored)
    description = repo / "quant_model_description_w8a16.json"
    description.write_text(json.dumps({f"{ATTENTION}q_b_proj.weight": "W8A16"}))
    return description.name


@pytest.mark.parametrize("how", ["offline", 503, None], ids=str)
@pytest.mark.parametrize("has_own_names", [False, True])
@pytest.mark.parametrize("filled_by", ["load_layer", "download"])
def test_a_cached_checkpoint_loads_at_once_without_the_hub(
    tmp_path, downloads, faults, monkeypatch, how, has_own_names, filled_by
):
    """A plain download leaves no record of the files that a repository lacks."""
    repo = tmp_path / "repo"
    if has_own_names:
        as_msmodelslim_writes_it(repo)
    if filled_by == "load_layer":
        mla.load_layer("owner/model", 0)
    else:
        for path in repo.iterdir():
            hf_hub_download("owner/model", path.name)
    go_without_the_hub(how, monkeypatch, faults)
    assert_same_bytes(mla.load_layer("owner/model", 0), mla.load_layer(repo, 0))


def test_without_the_hub_what_is_not_cached_is_not_called_missing(
    tmp_path, downloads, faults, monkeypatch
):
    description = as_msmodelslim_writes_it(tmp_path / "repo")
    mla.load_layer("owner/model", 0)
    snapshot = Path(hf_hub_download("owner/model", description)).parent
    go_without_the_hub(503, monkeypatch, faults)
    (snapshot / description).unlink()
    with pytest.raises(ConnectionError, match="unavailable for quant_model_description.json"):
        mla.load_layer("owner/model", 0)
    next(snapshot.glob("*.safetensors")).unlink()
    with pytest.raises(ConnectionError, match="unavailable for model.safetensors or"):
        mla.load_layer("owner/model", 0)


@pytest.mark.parametrize("name", ["model.safetensors", "tuned.safetensors"])
def test_a_cached_index_does_not_hide_the_file_that_transformers_reads(tmp_path, downloads, name):
    repo, (stored, floats) = tmp_path / "repo", layer_tensors(SMALL_V3, plain, seed=1)
    save_tensors(repo / name, stored)
    if name != "model.safetensors":
        fields = config_fields(SMALL_V3) | {"transformers_weights": name}
        (repo / "config.json").write_text(json.dumps(fields))
    hf_hub_download("owner/model", INDEX)
    assert_same_bytes(mla.load_layer("owner/model", 0), mla.make_weights(SMALL_V3, **floats))


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_config.json"])
def test_a_fault_on_one_file_does_not_make_it_absent(downloads, faults, name):
    faults[name] = 503, None
    with pytest.raises(ConnectionError, match=f"unavailable for {name}"):
        mla.load_layer("owner/model", 0)


def test_an_adapter_is_fetched_beside_the_weights_or_by_its_id(tmp_path, downloads):
    base = save(tmp_path / "base", config_fields(SMALL_V3), layer_tensors(SMALL_V3, plain)[0])
    repo, _ = write_adapter(tmp_path / "repo", SMALL_V3, ["kv_b_proj"])
    want = mla.load_layer(base, 0, adapter=repo)
    assert not np.array_equal(want.value_up, mla.load_layer(base, 0).value_up)
    assert_same_bytes(mla.load_layer("owner/model", 0), want)
    assert_same_bytes(mla.load_layer(base, 0, adapter="owner/model"), want)


def test_an_adapter_alone_is_no_model(tmp_path, downloads):
    write_adapter(tmp_path / "repo", SMALL_V3, ["o_proj"], base_model_name_or_path="owner/base")
    (tmp_path / "repo/config.json").unlink()
    with pytest.raises(ValueError, match="which it calls 'owner/base', with this as adapter="):
        mla.load_layer("owner/model", 0)
