"""A stand-in for Cloud Storage on loopback: the part of its JSON API that gcsfs and TensorStore use."""

# mypy: allow-untyped-defs
import contextlib
import http.server
import itertools
import json
import re
import threading
import urllib.parse

_TIME = "2026-01-01T00:00:00.000Z"


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # A client may cancel its request.
            super().handle()

    def log_message(self, *_):
        pass

    def reply(self, status, body=None, **headers):
        body = {"error": {"code": status, "message": self.responses[status][0]}} if status >= 400 else body or b""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def describe(self, name):
        data, generation = self.server.objects[name]
        fields = {"kind": "storage#object", "bucket": "store", "name": name, "updated": _TIME, "timeCreated": _TIME}
        return fields | {"size": str(len(data)), "generation": str(generation), "metageneration": "1"}

    def listing(self, prefix="", delimiter=None, **_):
        names = sorted(name for name in self.server.objects if name.startswith(prefix))
        deeper = [name for name in names if delimiter and "/" in name[len(prefix) :]]
        folders = sorted({name[: name.index("/", len(prefix)) + 1] for name in deeper})
        return {"items": [self.describe(name) for name in names if name not in deeper], "prefixes": folders}

    def store(self, name, data):
        if self.server.refused and re.search(self.server.refused, name):
            return self.reply(403)
        self.server.objects[name] = data, next(self.server.generations)
        return self.reply(200, self.describe(name))

    def upload(self, query, body):
        if "upload_id" in query:
            return self.store(query["upload_id"], body)
        if query["uploadType"] == "media":
            return self.store(query["name"], body)
        if query["uploadType"] == "resumable":
            name = urllib.parse.quote(json.loads(body)["name"])
            return self.reply(200, Location=f"{self.server.address}/upload/storage/v1/b/store/o?upload_id={name}")
        parts = re.fullmatch(rb"(?s)(--\S+)\n.*?\n\n(.*?)\n\1\n.*?\n\n(.*)\n\1--", body)
        return self.store(json.loads(parts[2])["name"], parts[3])

    def download(self, name):
        data, generation = self.server.objects[name]
        headers = {"x_goog_generation": generation, "x_goog_metageneration": 1}
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.reply(200, data, **headers)
        part = data[int(wanted[1]) : int(wanted[2] or len(data)) + 1]
        span = f"bytes {wanted[1]}-{int(wanted[1]) + len(part) - 1}/{len(data)}"
        return self.reply(206, part, Content_Range=span, **headers)

    def answer(self, body):
        url, objects = urllib.parse.urlsplit(self.path), self.server.objects
        query = dict(urllib.parse.parse_qsl(url.query))
        if not (route := re.fullmatch(r"(/upload|/download)?/storage/v1/b/store(/o/?(.*))?", url.path)):
            return self.reply(404)
        name, _, moved = urllib.parse.unquote(route[3] or "").partition("/moveTo/o/")
        if self.command == "GET" and self.server.failures and re.search(self.server.unreadable, name):
            return self.reply(self.server.failures.pop())
        generation = str(objects.get(name or query.get("name"), (None, 0))[1])
        if query.get("ifGenerationMatch", generation) != generation:
            return self.reply(412)
        if route[1] == "/upload":
            return self.upload(query, body)
        if not name:
            return self.reply(200, self.listing(**query) if route[2] else {"kind": "storage#bucket", "name": "store"})
        if name not in objects:
            return self.reply(404)
        if moved:
            return self.store(moved, objects.pop(name)[0])
        if self.command == "DELETE":
            del objects[name]
            return self.reply(204)
        if query.get("ifGenerationNotMatch") == generation:
            return self.reply(304)
        return self.download(name) if query.get("alt") == "media" else self.reply(200, self.describe(name))

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            self.answer(body)

    do_POST = do_PUT = do_DELETE = do_GET


@contextlib.contextmanager
def serving():
    """The bucket `store`. A process with `server.environment` talks to it alone, and looks for no credentials."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.generations, server.lock = {}, itertools.count(1), threading.Lock()
        server.unreadable, server.failures = "", []  # Reads of these names get these statuses, while any are left.
        server.refused, server.address = None, f"http://{(host := f'127.0.0.1:{server.server_port}')}"
        server.environment = {
            "STORAGE_EMULATOR_HOST": server.address,
            "TENSORSTORE_GCS_HTTP_URL": server.address,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": "/dev/null/none",  # This ends google.auth's search at its first step.
            "FSSPEC_GCS_TOKEN": "anon",
            "FSSPEC_GS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "true",
            "NO_GCE_CHECK": "true",
            "no_proxy": "127.0.0.1",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), host),
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
