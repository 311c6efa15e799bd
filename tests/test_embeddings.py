"""Recall with embeddings, against a mock endpoint."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import SECRET, titles

import rsi


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append({**body, "key": self.headers["Authorization"]})
        if server.mode == "slow":
            server.over.wait(30)
            return
        if len(body["input"]) > server.most or (server.mode == "picky" and "cat" in str(body["input"])):
            self.send_response(400)
            self.end_headers()
            self.wfile.write(b'{"error": "this input is not taken"}')
            return
        vectors = [[float("cat" in text or "feline" in text), float("helm" in text), 0.1] for text in body["input"]]
        replies = {
            "few": [],
            "zero": [[0, 0]] * len(vectors),
            "words": [["a"]] * len(vectors),
            "nan": [[float("nan")]] * len(vectors),
        }
        data = [{"index": n, "embedding": vector} for n, vector in enumerate(replies.get(server.mode, vectors))]
        self.send_response(429 if server.mode == "limited" else 200)
        self.end_headers()
        self.wfile.write(b"<html>" if server.mode == "html" else json.dumps({"data": data[::-1]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint(project, monkeypatch):
    project.add("Pets", "The office cat sleeps on the router")
    project.add("Helm", "Deploy with helm")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Endpoint)
    server.requests = []
    server.mode = ""
    server.most = 100
    server.over = threading.Event()
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.over.set()
    server.shutdown()


@pytest.mark.parametrize("prefix", ["RSI", "MEMFLYWHEEL"])
def test_meaning_finds_what_keywords_cannot_and_each_text_is_sent_once(repo, endpoint, monkeypatch, prefix):
    assert repo.project().search("feline") == []
    monkeypatch.setenv(f"{prefix}_EMBEDDING_ENDPOINT", endpoint.url)
    monkeypatch.setenv(f"{prefix}_EMBEDDING_API_KEY", "dummy")
    assert titles(repo.project().search(f"feline {SECRET}", 1)) == ["Pets"]
    assert titles(repo.project().recall("feline")) == ["Pets"]
    assert [len(request["input"]) for request in endpoint.requests] == [1, 2, 1]
    assert endpoint.requests[0]["input"] == ["feline [REDACTED]"]
    assert endpoint.requests[0]["key"] == "Bearer dummy"
    monkeypatch.setenv(f"{prefix}_EMBEDDING_MODEL", "another")
    repo.project().search("feline")
    assert len(endpoint.requests[-1]["input"]) == 2


def test_only_the_users_own_configuration_can_name_an_endpoint(repo, home, endpoint):
    for name in ("rsi-boot.yaml", ".rsi/config.yaml"):
        repo.write(name, f"embedding:\n  endpoint: {endpoint.url}\n")
    repo.project().search("feline")
    assert endpoint.requests == []
    repo.write(home / ".rsi/config.yaml", repo.read("rsi-boot.yaml"))
    assert titles(repo.project().search("feline", 1)) == ["Pets"]


@pytest.mark.parametrize("mode", ["slow", "limited", "html", "few", "zero", "words", "nan"])
def test_a_bad_endpoint_means_keywords_is_left_alone_and_shows_in_doctor(repo, endpoint, monkeypatch, mode):
    endpoint.mode = mode
    monkeypatch.setenv("RSI_EMBEDDING_ENDPOINT", endpoint.url)
    monkeypatch.setattr(rsi, "EMBEDDING_WAIT", 0.3)
    assert titles(repo.project().recall("helm")) == titles(repo.project().recall("helm")) == ["Helm"]
    assert len(endpoint.requests) == 1
    assert "fault  embeddings" in repo.run("doctor", code=1).stdout


def test_batches_shrink_to_what_the_server_takes(repo, project, endpoint, monkeypatch):
    for number in range(30):
        project.add(f"Note {number}", f"Module {number} has an owner")
    endpoint.most = 10
    monkeypatch.setenv("RSI_EMBEDDING_ENDPOINT", endpoint.url)
    repo.run("memory", "reindex")
    assert [len(request["input"]) for request in endpoint.requests] == [1, 32, 16, 8, 8, 8, 8]
    assert titles(repo.project().search("feline", 1)) == ["Pets"]


def test_a_failed_reindex_gives_the_servers_reason_and_so_does_doctor(repo, endpoint, monkeypatch):
    endpoint.mode = "picky"
    monkeypatch.setenv("RSI_EMBEDDING_ENDPOINT", endpoint.url)
    assert "this input is not taken" in repo.run("memory", "reindex", code=1).stdout
    assert "this input is not taken" in repo.run("doctor", code=1).stdout
    endpoint.mode = ""
    repo.run("memory", "reindex")
    repo.run("doctor")
