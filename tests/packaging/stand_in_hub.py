"""The routes of the Hub that get_kernel and `make publish` use, served on loopback from a folder."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "stand-in-token"


class StandInHub(ThreadingHTTPServer):
    """A branch of a kernel repository is the folder `repos/<owner>/<name>/<branch>`."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self._home = root / "repos", root / "home"
        self.requests = []
        self.account = {
            "name": "me",
            "orgs": [{"name": "your-org"}],
            "auth": {"accessToken": {"role": "write"}},
        }

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def environment(self):
        """Sends a client here, with an empty cache and no login."""
        return {
            "HF_ENDPOINT": "http://{}:{}".format(*self.server_address),
            "HF_HOME": self._home,
            "HF_HUB_DISABLE_UPDATE_CHECK": 1,
            "HF_HUB_DISABLE_XET": 1,
            "no_proxy": "127.0.0.1",
            # With telemetry off, kernels 0.16 sends an illegal header. What there is of it comes here.
            "DISABLE_TELEMETRY": "",
            "DO_NOT_TRACK": "",
        }

    def downloads(self):
        fetched = (path for method, path in self.requests if method == "GET" and "/resolve/" in path)
        return {path.split("/", 6)[6] for path in fetched}


class _Branch:
    def __init__(self, folder):
        self.name = folder.name
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        self.files = {path.relative_to(folder).as_posix(): path for path in paths}
        self.commit = _hash(
            repr([(name, path.stat().st_mtime_ns) for name, path in self.files.items()]).encode()
        )

    def entries(self, under, recursive):
        prefix = f"{under}/" if under else ""
        entries = {}
        for name, path in self.files.items():
            if not name.startswith(prefix):
                continue
            first, _, rest = name.removeprefix(prefix).partition("/")
            if recursive or not rest:
                entries[name] = {"type": "file", "size": path.stat().st_size, "oid": _hash(path.read_bytes())}
            else:
                entries[prefix + first] = {"type": "directory", "oid": self.commit}
        return [{"path": name, **entry} for name, entry in entries.items()]


def _hash(contents):
    return hashlib.sha1(contents).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append((self.command, unquote(url.path)))
        if url.path == "/api/whoami-v2":
            is_known = self.headers["Authorization"] == f"Bearer {TOKEN}"
            return self._send_json(self.server.account) if is_known else self._send(401)

        route = re.fullmatch(r"(?:/api)?/kernels/([^/]+/[^/]+)/(\w+)(?:/([^/]+)/?(.*))?", url.path)
        if route is None or not (self.server.repos / route[1]).is_dir():
            return self._refuse("RepoNotFound")
        repo_id, verb, revision, name = (unquote(part or "") for part in route.groups())
        branches = [_Branch(folder) for folder in (self.server.repos / repo_id).iterdir()]
        if verb == "refs":
            refs = [
                {"name": b.name, "ref": f"refs/heads/{b.name}", "targetCommit": b.commit} for b in branches
            ]
            return self._send_json({"branches": refs, "tags": [], "converts": []})
        for branch in branches:
            if revision in (branch.name, f"refs/heads/{branch.name}", branch.commit):
                return self._serve(repo_id, branch, verb, name, "recursive=true" in url.query.lower())
        return self._refuse("RevisionNotFound")

    do_HEAD = do_GET

    def _serve(self, repo_id, branch, verb, name, recursive):
        if verb == "revision":
            siblings = [{"rfilename": each} for each in branch.files]
            return self._send_json({"id": repo_id, "sha": branch.commit, "siblings": siblings})
        if verb == "tree":
            return self._send_json(branch.entries(name, recursive))
        if verb == "resolve" and name in branch.files:
            contents = branch.files[name].read_bytes()
            return self._send(200, contents, {"ETag": f'"{_hash(contents)}"', "X-Repo-Commit": branch.commit})
        return self._refuse("EntryNotFound")

    def _refuse(self, code):
        self._send(404, headers={"X-Error-Code": code})

    def _send_json(self, value):
        self._send(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

    def _send(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
