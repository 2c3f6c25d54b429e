"""Where models come from: a hub on loopback, the hub's cache and an Ollama store."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
_ROUTE = re.compile(r"/(?:api/models/)?([^/]+/[^/]+)/(revision|tree|resolve|store)/(\w+)/?(.*)")


def files_of(folder):
    return {x.relative_to(folder).as_posix(): x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


def etag_of(file, data):
    if file.endswith((".gguf", ".safetensors")):
        return hashlib.sha256(data).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def put_in_cache(cache, name, files, commit=COMMIT):
    """As the hub's client leaves a download. Returns the snapshot."""
    repository = Path(cache, "models--" + name.replace("/", "--"))
    for folder in ("blobs", "refs"):
        (repository / folder).mkdir(parents=True, exist_ok=True)
    (repository / "refs" / "main").write_text(commit)
    for file, data in files.items():
        blob, link = repository / "blobs" / etag_of(file, data), repository / "snapshots" / commit / file
        blob.write_bytes(data)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to("../" * (2 + file.count("/")) + f"blobs/{blob.name}")
    return repository / "snapshots" / commit


def put_in_ollama(store, place, **layers):
    """`place` is HOST/NAMESPACE/MODEL/TAG. A layer is a file, a text or a JSON value. Returns their blobs."""
    blobs, listed = {}, []
    for kind, given in layers.items():
        text = given if isinstance(given, str | Path) else json.dumps(given)
        data = text.read_bytes() if isinstance(text, Path) else text.encode()
        digest = hashlib.sha256(data).hexdigest()
        blobs[kind] = Path(store, "blobs", f"sha256-{digest}")
        blobs[kind].parent.mkdir(parents=True, exist_ok=True)
        blobs[kind].write_bytes(data)
        media = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media, "digest": f"sha256:{digest}", "size": len(data)})
    manifest = Path(store, "manifests", place)
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return blobs


class MockHub(ThreadingHTTPServer):
    """As the real one, it sends a request for weights on to another address."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubRequest)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # from a name to its files
        self.commit = COMMIT
        self.starts = []  # the first byte of each download of weights
        self.cuts = []  # for the next such downloads: the bytes after which each drops, or None to refuse it
        self.stall = None  # an event that a cut download waits for, before it drops
        self.ranges = True
        self.tampered = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that hangs up is no fault."""


class _HubRequest(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if not route or (files := self.server.repositories.get(route[1])) is None:
            return self._send(404, {"X-Error-Code": "RepoNotFound"})
        name, kind, _, file = route.groups()
        commit = self.server.commit
        if kind == "revision":
            return self._json({"id": name, "sha": commit, "siblings": [{"rfilename": x} for x in files]})
        if kind == "tree":
            return self._json(
                [{"type": "file", "path": x, "size": len(y), "oid": etag_of("", y)} for x, y in files.items()]
            )
        if file not in files:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        data, etag = files[file], etag_of(file, files[file])
        if kind == "store":
            return self._weights(data)
        if len(etag) == 40:
            return self._send(200, {"ETag": f'"{etag}"', "X-Repo-Commit": commit}, data)
        place = f"http://localhost:{self.server.server_port}/{name}/store/{commit}/{file}"
        linked = {"X-Linked-Etag": f'"{etag}"', "X-Linked-Size": len(data)}
        return self._send(302, {"Location": place, "X-Repo-Commit": commit, **linked})

    do_HEAD = do_GET

    def _weights(self, data):
        hub, asked = self.server, re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        start = int(asked[1]) if asked and hub.ranges else 0
        headers = {"Content-Range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        if self.command == "HEAD":
            return self._send(200, {}, data)
        hub.starts.append(start)
        data = data[:-1] + b"?" if hub.tampered else data
        if (cut := hub.cuts.pop(0) if hub.cuts else len(data)) is None:
            return self._send(500, {})
        self._send(206 if start else 200, headers, data[start:], cut)
        return hub.stall and cut < len(data) and hub.stall.wait()

    def _json(self, value):
        self._send(200, {"Content-Type": "application/json"}, json.dumps(value).encode())

    def _send(self, status, headers, body=b"", cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:cut])
