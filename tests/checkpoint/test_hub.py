"""The real huggingface_hub client, against a hub on loopback."""

import hashlib
import http.server
import json
import threading

import pytest
from huggingface_hub import constants

import mla_jax as mla
from tests.checkpoint.writing import config_fields, layer_tensors, plain, save
from tests.support import SMALL_V3, assert_same_bytes

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def downloads(tmp_path, monkeypatch):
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
            self.send_response(200 if data else 404)
            if not data:
                self.send_header("X-Error-Code", "EntryNotFound" if is_known else "RepoNotFound")
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(data).hexdigest())
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            if data := self.do_HEAD():
                fetched.append(self.path.split("/resolve/")[1])
                self.wfile.write(data)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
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


def test_what_the_hub_lacks(tmp_path, downloads):
    with pytest.raises(FileNotFoundError, match="owner/other is not a folder, and the hub"):
        mla.load_layer("owner/other", 0)
    (tmp_path / "repo/model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="00002.safetensors, .* missing from the hub"):
        mla.load_layer("owner/model", 0)
