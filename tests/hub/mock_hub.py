"""A stand-in for the Hugging Face hub on 127.0.0.1 that huggingface_hub accepts too, with faults to order."""

import hashlib
import json
import select
import socket
import ssl
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE_SIZE = 5


@dataclass
class Seen:
    method: str
    path: str
    headers: dict


@dataclass
class Fault:
    """What happens to the next `times` requests whose path contains `where`."""

    where: str
    times: int = 1
    status: int | None = None
    headers: dict | None = None
    body: bytes | None = None
    cut_after: int | None = None
    hold: threading.Event | None = None  # Goes silent until this is set: at cut_after, or else before answering.
    ignore_range: bool = False


def git_sha1(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def is_lfs(path):
    return path.endswith((".safetensors", ".bin", ".parquet"))


def blob_name(path, content):
    return hashlib.sha256(content).hexdigest() if is_lfs(path) else git_sha1(content)


def describe(path, content):
    entry = {"type": "file", "path": path, "size": len(content), "oid": git_sha1(content)}
    if is_lfs(path):
        entry["oid"] = git_sha1(b"pointer to " + content)
        entry["lfs"] = {"oid": blob_name(path, content), "size": len(content), "pointerSize": 130}
    return entry


def tls_context(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(authority / "hub.pem", authority / "hub.key")
    return context


class Server(ThreadingHTTPServer):
    def __init__(self, handler, tls=None):
        super().__init__(("127.0.0.1", 0), handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.seen = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Clients hang up on purpose here."""

    def stop(self):
        self.shutdown()
        self.server_close()

    def __exit__(self, *_):
        self.stop()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def record(self):
        self.server.seen.append(Seen(self.command, self.path, dict(self.headers)))


class Hub(Server):
    def __init__(self, tls=None):
        super().__init__(HubHandler, tls)
        self.commits = {}  # (kind, name) -> revision -> commit
        self.files = {}  # commit -> path -> content
        self.faults = []
        self.token = None  # If set, every repository is private.
        self.bad_tokens = {}  # token -> why it is refused, even for a public repository
        self.elsewhere = None  # Another Hub, for large files and later pages.

    def publish(self, name, files, kind="models", branch="main"):
        commit = hashlib.sha1(repr((name, files)).encode()).hexdigest()
        self.commits.setdefault((kind, name), {}).update({branch: commit, commit: commit})
        self.files[commit] = files
        return commit

    def fail(self, where, **how):
        self.faults.append(Fault(where, **how))

    def downloads(self, name=""):
        return [s for s in self.seen if s.method == "GET" and "/resolve/" in s.path and s.path.endswith(name)]


class HubHandler(Handler):
    def do_GET(self):
        self.record()
        self.fault = next((f for f in self.server.faults if f.times and f.where in self.path), Fault(""))
        self.fault.times -= 1
        if self.fault.hold and self.fault.cut_after is None:
            self.fault.hold.wait(30)
        if self.fault.status:
            self.answer(self.fault.status, self.fault.headers, self.fault.body or b"")
        else:
            self.route()

    do_HEAD = do_GET

    def route(self):
        hub, url = self.server, urlsplit(self.path)
        parts = [unquote(part) for part in url.path.split("/")[1:]]
        if parts[0] == "api":
            parts = parts[1:]
        elif parts[0] != "datasets":
            parts = ["models", *parts]
        kind, owner, name, verb, revision, *path = parts if len(parts) > 3 else [*parts, "revision", "main"]
        name = f"{owner}/{name}"

        if message := hub.bad_tokens.get(self.headers.get("Authorization", "").removeprefix("Bearer ")):
            return self.answer(401, {"X-Error-Message": message})
        allowed = not hub.token or self.headers["Authorization"] == f"Bearer {hub.token}"
        if (kind, name) not in hub.commits or not allowed:
            return self.answer(
                401, {"X-Error-Message": f"Invalid username or password: {self.headers['Authorization']}"}
            )
        if not (commit := hub.commits[kind, name].get(revision)):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if verb == "revision":
            return self.answer(200, {}, json.dumps({"id": name, "sha": commit}).encode())
        if verb == "tree":
            return self.list_page(hub.files[commit], url)
        return self.send_file(commit, "/".join(path), url)

    def list_page(self, files, url):
        entries = [{"type": "directory", "path": "folder", "oid": "0" * 40, "size": 0}]
        entries += [describe(path, content) for path, content in files.items()]
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        end = start + PAGE_SIZE
        link = f'<{(self.server.elsewhere or self.server).url}{quote(url.path)}?cursor={end}>; rel="next"'
        self.answer(200, {"Link": link} if end < len(entries) else {}, json.dumps(entries[start:end]).encode())

    def send_file(self, commit, path, url):
        content = self.server.files[commit].get(path)
        headers = {"X-Repo-Commit": commit}
        if content is None:
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        if self.server.elsewhere and is_lfs(path):
            return self.answer(302, {"Location": f"{self.server.elsewhere.url}{url.path}?signature=signed-secret"})
        headers["ETag"] = f'"{blob_name(path, content)}"'
        content = self.fault.body or content
        if not self.headers["Range"] or self.fault.ignore_range:
            return self.answer(200, headers, content)
        start = int(self.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        return self.answer(206, headers, content[start:])

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: self.fault.cut_after])
        if self.fault.cut_after is not None:
            self.close_connection = True
            if self.fault.hold:
                self.fault.hold.wait(30)


class Proxy(Server):
    """Relays everything to one server, whichever host was asked for."""

    def __init__(self, target):
        super().__init__(ProxyHandler)
        self.target = target


class ProxyHandler(Handler):
    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        self.relay(b"")

    def do_GET(self):
        self.relay(
            f"{self.requestline}\r\n".encode()
            + "".join(f"{key}: {value}\r\n" for key, value in self.headers.items()).encode()
            + b"\r\n"
        )

    def relay(self, opening):
        self.record()
        self.close_connection = True
        with socket.create_connection(self.server.target.server_address) as upstream:
            upstream.sendall(opening)
            other = {upstream: self.connection, self.connection: upstream}
            while (ready := select.select(list(other), [], [], 30)[0]) and (data := ready[0].recv(1 << 16)):
                other[ready[0]].sendall(data)
