"""A stand-in for the Hugging Face hub on loopback, which serves local folders under real names."""

import contextlib
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

COMMIT = "0" * 39 + "1"


def _entry(root, path):
    entry = {"path": str(path.relative_to(root)), "oid": COMMIT, "type": "directory" if path.is_dir() else "file"}
    return entry | {"size": path.stat().st_size}


def _reply(repositories, commit, url, form):
    """The body, or else the hub's error code."""
    match = re.fullmatch(
        r"(/api)?(?:/models|/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)(?:/[^/]+(?:/(.*))?)?)?", unquote(url.path)
    )
    if not match or match[2] not in repositories:
        return "RepoNotFound"
    root, action, path = repositories[match[2]], match[3], repositories[match[2]] / (match[4] or "")
    if action == "resolve":
        return path.read_bytes() if path.is_file() else "EntryNotFound"
    if action == "tree":
        inside = path.rglob("*") if "recursive=true" in url.query.lower() else path.glob("*")
        return [_entry(root, child) for child in inside] if path.is_dir() else "EntryNotFound"
    if action == "paths-info":
        return [_entry(root, root / name) for name in form.get("paths", []) if (root / name).exists()]
    siblings = [{"rfilename": str(file.relative_to(root))} for file in root.rglob("*") if file.is_file()]
    return {"id": match[2], "sha": commit, "siblings": siblings, "private": False}


@contextlib.contextmanager
def serve_hub(repositories, cache, later=None):
    """Gives the environment of a client. The server is its proxy too, so no request can go anywhere else.

    `later` has the repositories at further commits, the last of which is `main`.
    """

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            commits = {COMMIT: repositories} | (later or {})
            commit = next((commit for commit in commits if commit in self.path), list(commits)[-1])
            reply = _reply(commits[commit], commit, urlparse(self.path), form)
            content = {"error": reply} if isinstance(reply, str) else reply
            body = reply if isinstance(reply, bytes) else json.dumps(content).encode()
            self.send_response(404 if isinstance(reply, str) else 200)
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            for name, value in (headers | ({"X-Error-Code": reply} if isinstance(reply, str) else {})).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        do_GET = do_HEAD = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        hub = {"HF_ENDPOINT": url, "HF_HOME": str(cache), "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        yield inherited | hub | {"http_proxy": url, "https_proxy": url}
        server.shutdown()


@contextlib.contextmanager
def accept_uploads(files=(), commits=("Initial commit",), of_files=None, private=True):
    """Gives an address that takes one repository's commits, and a list of what it was sent. It has `files` already."""
    received = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body, path = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlparse(self.path).path
            sent, address = [json.loads(line) for line in body.splitlines()], f"{url}/me/model"
            reply = {
                "url": address,
                "id": "me/model",
                "private": private,
                "sha": COMMIT,
                "commitOid": COMMIT,
                "commitUrl": f"{address}/commit/1",
            }
            if "/tree/" in path:
                last = {"id": COMMIT, "title": of_files or commits[0], "date": "2026-01-01T00:00:00Z"}
                reply = [{"type": "file", "path": name, "size": 1, "oid": COMMIT, "lastCommit": last} for name in files]
            elif "/commits/" in path:
                reply = [
                    {"id": COMMIT, "authors": [], "date": "2026-01-01T00:00:00Z", "title": title, "message": ""}
                    for title in commits
                ]
            elif "/preupload/" in path:
                reply = {
                    "files": [each | {"uploadMode": "regular", "shouldIgnore": False} for each in sent[0]["files"]]
                }
            elif path.endswith("/create") or "/commit/" in path:
                received.extend(sent)
            body = json.dumps(reply).encode()
            self.send_response(200)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        yield url, received
        server.shutdown()
