"""A model hub on loopback, with a second server as its storage, and with faults on request."""

import hashlib
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY = "org/model"
PAGE = 3


@dataclass(frozen=True)
class Request:
    server: str  # "hub" or "storage"
    path: str
    authorization: str | None
    first: int
    last: int | None
    is_proxied: bool


class Hub:
    """`fault(request, handler)` may answer in the server's place, and then returns True."""

    def __init__(self, files, repository=REPOSITORY):
        self.repository = repository
        self.commits, self.requests, self.fault = {}, [], None
        self.commit(files)
        self.servers = {role: Server(self, role) for role in ("hub", "storage")}
        self.url = self.servers["hub"].url

    def commit(self, files):
        self.main = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[self.main] = files

    def close(self):
        for server in self.servers.values():
            server.shutdown()
            server.server_close()

    def downloads(self):
        """The shards that were asked for up to their end, once for each time."""
        files = self.commits[self.main]
        ends = ((r.path.rpartition("/")[2], r) for r in self.requests if r.server == "storage")
        return sorted(name for name, r in ends if r.first == 0 and r.last == len(files[name]) - 1)


def entry_of(name, data):
    blob = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
    entry = {"type": "file", "path": name, "size": len(data), "oid": blob}
    if name.endswith((".safetensors", ".zst")):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data)}
    return entry


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, hub, role):
        super().__init__(("127.0.0.1", 0), Handler)
        self.hub, self.role, self.url = hub, role, f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass  # A client may hang up.


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=None, cut_at=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:cut_at])
        self.close_connection = cut_at is not None
        return True

    def send_range(self, data, cut_at=None):
        first, last = self.asked.first, self.asked.last
        headers = {"Content-Range": f"bytes {first}-{last}/{len(data)}"}
        return self.answer(206, data[first : last + 1], headers, cut_at)

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        self.asked = Request(
            self.server.role,
            unquote(url.path),
            self.headers.get("Authorization"),
            int(first),
            int(last) if last else None,
            bool(url.scheme),
        )
        hub.requests.append(self.asked)
        if not (hub.fault and hub.fault(self.asked, self)):
            self.route(hub, self.asked.path, parse_qs(url.query))

    def route(self, hub, path, query):
        api = f"/api/models/{hub.repository}/"
        if path.startswith(api + "revision/"):
            self.send_commit(hub, path.removeprefix(api + "revision/"))
        elif path.startswith(api + "tree/"):
            self.send_tree(hub.commits[path.rpartition("/")[2]], int(query.get("cursor", [0])[0]))
        elif path.startswith(f"/{hub.repository}/resolve/"):
            commit, name = path.split("/", 5)[4:]
            if self.server.role == "hub" and name.endswith((".safetensors", ".zst")):
                self.answer(302, headers={"Location": hub.servers["storage"].url + self.path})
            else:
                self.send_range(hub.commits[commit][name])
        else:
            self.answer(401, headers={"X-Error-Code": "RepoNotFound"})

    def send_commit(self, hub, revision):
        commit = hub.main if revision == "main" else revision
        if commit in hub.commits:
            self.answer(200, json.dumps({"id": hub.repository, "sha": commit}).encode())
        else:
            self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})

    def send_tree(self, files, start):
        """The link names the storage, as a mirror's may name another host."""
        page = [entry_of(*file) for file in list(files.items())[start : start + PAGE]]
        host = self.server.hub.servers["storage"].url
        link = f'<{host}/elsewhere?recursive=true&cursor={start + PAGE}>; rel="next"'
        headers = {"Link": link} if start + PAGE < len(files) else {}
        self.answer(200, json.dumps(page).encode(), headers)
