"""A Hugging Face hub on loopback, with one model."""

import contextlib
import hashlib
import http.server
import json
import threading

MODEL = "owner/tiny"


class MockHub(http.server.ThreadingHTTPServer):
    """As a mirror it lists nothing, and its 404s are bare. `statuses` makes single files fail."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_mirror, self.revisions, self.statuses, self.requests = True, {}, {}, []
        self.serves_commits = True  # or else only "main" and the tags
        self.tags = {}
        self.after_download = lambda name: None

    def publish(self, folder):
        self.main = f"{len(self.revisions):040x}"
        files = (path for path in folder.rglob("*") if path.is_file())
        self.revisions[self.main] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
        return self.main


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        if path.startswith(f"/{MODEL}/resolve/"):
            revision, name = path.split("/", 5)[4:]
            commit = {"main": hub.main, **hub.tags}.get(revision, hub.serves_commits and revision)
            if commit in hub.revisions:
                self.send_file(commit, name)
            else:
                self.send(404)
        elif hub.is_mirror or not path.startswith(f"/api/models/{MODEL}"):
            self.send(404)
        elif "/tree/" in path:
            files = hub.revisions[hub.main].items()
            tree = [{"type": "file", "path": name, "size": len(x), "oid": _hash(x)} for name, x in files]
            self.send(200, json.dumps(tree).encode())
        else:
            self.send(200, json.dumps({"id": MODEL, "sha": hub.main}).encode())

    do_HEAD = do_GET

    def send_file(self, commit, name):
        hub = self.server
        if name in hub.statuses:
            self.send(hub.statuses[name])
        elif (content := hub.revisions[commit].get(name)) is None:
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            self.send(404, headers={} if hub.is_mirror else headers)
        else:
            if self.command == "GET":
                hub.after_download(name)
            self.send(200, content, {"X-Repo-Commit": commit, "ETag": f'"{_hash(content)}"'})

    def send(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def _hash(content):
    return hashlib.sha1(content).hexdigest()


@contextlib.contextmanager
def running_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
