"""What counts as an absent file, through huggingface_hub and a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download, hf_api

from magellax.models.pretrained import files

MODEL, COMMIT = "some/model", "1" * 40
FILES = {"config.json": b"{}", "adapter_config.json": b'{"r": 2}', "generation_config.json": b'{"eos_token_id": 7}'}
ABSENT = "chat_template.jinja"


class Hub(BaseHTTPRequestHandler):
    """`server.failing` maps the end of a path to a status. With `server.mirror`, an absent file is a bare 404."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        status, headers, body = self.answer(self.path.partition("?")[0])
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        return body

    def answer(self, path):
        name, commit = path.rpartition("/")[2], {"X-Repo-Commit": COMMIT}
        for end, status in self.server.failing.items():
            if path.endswith(end):
                return status, {}, b""
        if "/tree/" in path:
            tree = [{"type": "file", "path": x, "size": len(body), "oid": digest(body)} for x, body in FILES.items()]
            return 200, {}, json.dumps(tree).encode()
        if path.startswith("/api/"):
            return (
                200,
                {},
                json.dumps({"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": x} for x in FILES]}).encode(),
            )
        if name in FILES:
            return 200, commit | {"ETag": digest(FILES[name])}, FILES[name]
        return 404, {} if self.server.mirror else commit | {"X-Error-Code": "EntryNotFound"}, b""

    def log_message(self, *_):
        pass


def digest(body):
    return hashlib.sha1(body).hexdigest()


@pytest.fixture(params=["hub", "mirror"])
def hub(request, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.failing, server.mirror = {}, request.param == "mirror"
    endpoint = f"http://127.0.0.1:{server.server_port}"
    # As HF_ENDPOINT and the like would set them, which are read only at import.
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    for module in (constants, file_download):  # older versions keep a copy in the second
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
    assert huggingface_hub.hf_hub_url(MODEL, ABSENT).startswith(endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between retries
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    files._hub_has.cache_clear()
    yield server
    files._hub_has.cache_clear()
    server.shutdown()
    server.server_close()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    files._hub_has.cache_clear()


@pytest.mark.parametrize("status", [403, 404, 429, 500, 503])
def test_an_error_is_no_absence_and_is_not_remembered(hub, status):
    hub.failing = {"adapter_config.json": status, "generation_config.json": status}
    with pytest.raises(ValueError, match=r"no record of its adapter_config\.json"):
        files.base_of(MODEL)
    with pytest.raises(ValueError, match=r"no record of its generation_config\.json"):
        files.optional_json(MODEL, "generation_config.json")
    hub.failing = {}
    assert files.has(MODEL, "adapter_config.json")
    assert files.optional_json(MODEL, "generation_config.json") == {"eos_token_id": 7}


def test_a_hub_that_fails_altogether_leaves_only_what_the_cache_recorded(hub):
    assert files.has(MODEL, "config.json") and not files.has(MODEL, ABSENT)
    hub.failing = {"": 503}
    files._hub_has.cache_clear()
    assert files.has(MODEL, "config.json") and not files.has(MODEL, ABSENT)
    with pytest.raises(ValueError, match="hub is unreachable"):
        files.has(MODEL, "adapter_config.json")


@pytest.mark.parametrize("model", [MODEL, f"{MODEL}@{COMMIT}"])
def test_what_was_asked_once_is_known_offline(hub, monkeypatch, model):
    names = [*FILES, ABSENT]
    assert [files.has(model, name) for name in names] == [True, True, True, False]
    go_offline(monkeypatch)
    assert [files.has(model, name) for name in names] == [True, True, True, False]


def test_offline_a_file_that_was_never_asked_for_is_refused_with_a_folder_to_give_instead(hub, monkeypatch):
    folder = files.fetch(MODEL, "config.json").parent
    go_offline(monkeypatch)
    with pytest.raises(ValueError, match="unset HF_HUB_OFFLINE for one run") as refusal:
        files.base_of(MODEL)
    assert str(folder) in str(refusal.value) and files.base_of(str(folder)) == str(folder)


def test_offline_the_list_that_hf_download_kept_tells_an_absent_file_from_one_left_out(hub, monkeypatch):
    huggingface_hub.snapshot_download(MODEL, ignore_patterns="adapter*")
    go_offline(monkeypatch)
    assert files.has(MODEL, "generation_config.json") and not files.has(MODEL, ABSENT)
    with pytest.raises(ValueError, match=r"no record of its adapter_config\.json"):
        files.has(MODEL, "adapter_config.json")
