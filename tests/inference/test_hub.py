"""`load("hf://user/name")`, against a stand-in for the Hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import python

from fgvc_fast import load

SCRIPT = """
import json, sys, fgvc_fast
found = [fgvc_fast.load("hf://user/birds", device="cpu").predict(sys.argv[1]).confidence[0]]
for name in ("hf://user/absent", "hf://a/b/c"):
    try:
        fgvc_fast.load(name)
    except fgvc_fast.InputError as error:
        found.append(str(error))
print(json.dumps(found))
"""


def test_a_published_run_predicts_as_its_folder_does(trained, rows, tmp_path):
    fetched = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            known = self.path.startswith("/user/birds/resolve/")
            content = (trained.run_folder / self.path.rpartition("/")[2]).read_bytes() if known else b""
            self.send_response(200 if known else 404)
            self.send_header(*(("X-Repo-Commit", "a" * 40) if known else ("X-Error-Code", "RepoNotFound")))
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            if content := self.do_HEAD():
                fetched.append(self.path.rpartition("/")[2])
                self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HF_TOKEN": ""}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
        confidence, absent, malformed = json.loads(python("-c", SCRIPT, rows.path[0], env=env))
        server.shutdown()
    assert confidence == pytest.approx(load(trained.run_folder, device="cpu").predict(rows.path[0]).confidence[0])
    assert fetched == ["model.json", "model.safetensors"]
    assert absent.startswith("hf://user/absent could not be downloaded") and "hf://a/b/c" in malformed
