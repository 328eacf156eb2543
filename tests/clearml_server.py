"""A fake of ClearML's API and file servers on loopback, with just enough for the real SDK."""

import email
import gzip
import json
import os
import threading
import time
import uuid
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import jwt

_STATUSES = {"started": "in_progress", "stopped": "stopped", "completed": "completed", "failed": "failed"}


class ClearMlStore:
    def __init__(self):
        self.items = defaultdict(dict)
        self.events, self.files = [], {}

    def handle_request(self, service, action, request):
        """Return the response data, or None for an unknown id."""
        if service == "auth":
            claims = {"exp": time.time() + 86400, "api_version": "2.23", "server_version": "1.16", "tenant": "t"}
            return {"token": jwt.encode(claims, jwt.Key.load("a key that is long enough for HS256", "HS256"), "HS256")}
        items, entity_name = self.items[service], service.removesuffix("s")
        if action == "create":
            item = request | {"id": uuid.uuid4().hex}
            items[item["id"]] = (
                {"status": "created", "execution": {}, "output": {}} if entity_name == "task" else {}
            ) | item
            return {"id": item["id"]}
        if action.startswith("get_all"):
            return {service: [item for item in items.values() if item["id"] in (request.get("id") or items)]}
        if service not in ("tasks", "models", "projects"):
            return {}
        if (item := items.get(request.get(entity_name))) is None:
            return None
        if action == "get_by_id":
            return {entity_name: item}
        if action in _STATUSES:
            item["status"] = _STATUSES[action]
        elif action in ("edit", "update"):
            item.update({key: value for key, value in request.items() if key not in (entity_name, "force")})
        return {"updated": 1, "fields": {}}

    def get_scalars(self, group, series):
        return {
            event["iter"]: event["value"]
            for event in self.events
            if event.get("metric") == group and event["variant"] == series
        }


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send_body(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def _handle_file_request(self, body):
        store = self.server.store
        if self.command != "POST":
            name = unquote(self.path).removeprefix("/files").lstrip("/")
            return self._send_body(store.files.get(name, b""), 200 if name in store.files else 404)
        form = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body)
        for part in form.get_payload():
            store.files[part.get_filename().lstrip("/").removeprefix("files/")] = part.get_payload(decode=True)
        return self._send_body(b"[]")

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if not self.path.startswith("/api"):
            return self._handle_file_request(body)
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        service, action = self.path.partition("?")[0].rpartition("/")[2].split(".")
        if action == "add_batch":
            self.server.store.events += map(json.loads, body.splitlines())
            data = {"added": 1, "errors": 0}
        else:
            data = self.server.store.handle_request(service, action, json.loads(body or "{}"))
        status = 400 if data is None else 200
        endpoint = {"name": f"{service}.{action}", "requested_version": "2.23", "actual_version": "2.23"}
        meta = {"id": "0", "trx": "0", "endpoint": endpoint, "result_code": status, "result_subcode": 0}
        meta |= {"result_msg": "Invalid id" if data is None else "OK", "error_stack": ""}
        return self._send_body(json.dumps({"meta": meta, "data": data or {}}).encode(), status)

    do_POST = do_HEAD = do_GET


@contextmanager
def serve_clearml():
    """Yield the address and the store."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.store = ClearMlStore()
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", server.store
        finally:
            server.shutdown()


def configure_sdk(monkeypatch, home, address):
    """Point the SDK at `address`, and hide the user's ClearML settings."""
    for name in [name for name in os.environ if name.startswith(("CLEARML_", "TRAINS_"))]:
        monkeypatch.delenv(name)
    hosts = {"API_HOST": f"{address}/api", "WEB_HOST": address, "FILES_HOST": f"{address}/files"}
    for name, value in (hosts | {"API_ACCESS_KEY": "key", "API_SECRET_KEY": "secret"}).items():
        monkeypatch.setenv(f"CLEARML_{name}", value)
    for name in ("HOME", "XDG_CACHE_HOME", "CLEARML_CACHE_DIR"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    home.mkdir()
