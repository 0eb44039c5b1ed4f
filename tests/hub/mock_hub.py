"""The two hub routes that a load uses, served on loopback."""

import hashlib
import json
import re
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

REPOSITORY = "example/model"
DISCONNECT = 0  # as a status: close the connection with no response
_INFO_ROUTE = re.compile(rf"/api/models/{REPOSITORY}(?:/revision/([^/]+))?")
_FILE_ROUTE = re.compile(rf"/{REPOSITORY}/resolve/([^/]+)/(.+)")


class MockHub(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files_by_commit, self.refs, self.requests = {}, {}, []
        self.failures, self.commit_dates = [], {}
        self.on_request = lambda request: None

    def push_commit(self, files, ref="main", commit_time=None):
        commit = hashlib.sha1(str(len(self.files_by_commit)).encode()).hexdigest()
        self.files_by_commit[commit], self.refs[ref] = files, commit
        date = datetime.now(UTC) if commit_time is None else datetime.fromtimestamp(commit_time, UTC)
        self.commit_dates[commit] = date.strftime("%Y-%m-%dT%H:%M:%S.000Z")
        return commit

    def fail_requests(self, pattern, status, count=1000):
        """Answer the next `count` requests whose "METHOD path" matches `pattern` with `status`."""
        self.failures += [(pattern, status)] * count

    def create_response(self, request):
        self.requests.append(request)
        self.on_request(request)
        for failure in self.failures:
            if re.search(failure[0], request):
                self.failures.remove(failure)
                return failure[1], {}, b""
        path = request.partition(" ")[2]
        route = _INFO_ROUTE.fullmatch(path) or _FILE_ROUTE.fullmatch(path)
        if route is None:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        revision = unquote(route[1] or "main")
        commit = self.refs.get(revision, revision)
        if commit not in self.files_by_commit:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.files_by_commit[commit]
        if route.re is _INFO_ROUTE:
            info = {"id": REPOSITORY, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            info["lastModified"] = self.commit_dates[commit]
            return 200, {}, json.dumps(info).encode()
        content = files.get(unquote(route[2]))
        if content is None:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.create_response(f"{self.command} {self.path.partition('?')[0]}")
        if status == DISCONNECT:
            return
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass
