"""The stand-in hub's side of an upload: accounts, new repositories, Git LFS and commits."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field

TOKEN = "hf_" + "standin" * 5
USER = "me"
_NOT_FOUND = 404, {"X-Error-Code": "RepoNotFound"}, b""


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0
    writable: bool = True

    @property
    def sha(self):
        return hashlib.sha1(str(self.commits).encode()).hexdigest()


def _json(content, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(content).encode()


class Uploads:
    def __init__(self, endpoint):
        self.endpoint = endpoint
        self.role = "write"
        self.repos = {}
        self.bodies = []  # all that was sent
        self._large = {}

    def answer(self, method, path, headers, body):
        self.bodies.append(body)
        if method == "PUT":  # a signed address, which takes no token
            self._large[hashlib.sha256(body).hexdigest()] = body
            return 200, {}, b""
        is_known = headers.get("Authorization") == f"Bearer {TOKEN}"
        if download := re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path):
            return self._download(self.repos.get(download[1]), download[2], is_known)
        if not is_known:
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        if path == "/api/whoami-v2":
            return _json({"name": USER, "auth": {"accessToken": {"role": self.role}}})
        if path == "/api/validate-yaml":
            return _json({"errors": [], "warnings": []})
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path.endswith(".git/info/lfs/objects/batch"):
            return _json({"objects": list(map(self._place_for, json.loads(body)["objects"]))})
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/([^/]+).*)?", path)
        if not api or api[1] not in self.repos:
            return _NOT_FOUND
        return self._of_repo(api[1], api[2], body)

    def _create(self, request):
        name = f"{request['organization']}/{request['name']}"
        url = {"url": f"{self.endpoint}/{name}"}
        if name in self.repos:
            return _json(url, 409)
        if request["organization"] != USER:
            return 403, {}, b""
        self.repos[name] = Repo(private=request.get("visibility") == "private")
        return _json(url)

    def _place_for(self, large):
        return large | {"actions": {"upload": {"href": f"{self.endpoint}/large/{large['oid']}"}}}

    def _of_repo(self, name, action, body):
        repo = self.repos[name]
        if action in (None, "revision"):
            siblings = [{"rfilename": file} for file in repo.files]
            return _json(
                {"id": name, "sha": repo.sha, "private": repo.private, "siblings": siblings}
            )
        if not repo.writable:
            return 403, {}, b""
        if action == "auth-check":
            return _json({})
        if action == "preupload":
            files = json.loads(body)["files"]
            for file in files:
                is_large = file["path"].endswith((".safetensors", ".gguf"))
                file.update(uploadMode="lfs" if is_large else "regular", shouldIgnore=False)
            return _json({"files": files})
        if action != "commit":
            return 404, {}, b""
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                repo.files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                repo.files[value["path"]] = self._large[value["oid"]]
            elif line["key"] == "deletedFile":
                del repo.files[value["path"]]
        repo.commits += 1
        url = f"{self.endpoint}/{name}/commit/{repo.sha}"
        return _json({"commitUrl": url, "commitOid": repo.sha})

    def _download(self, repo, file, is_known):
        if repo is None or (repo.private and not is_known):
            return _NOT_FOUND
        if file not in repo.files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repo.sha}, b""
        content = repo.files[file]
        etag = hashlib.sha1(content).hexdigest()
        return 200, {"X-Repo-Commit": repo.sha, "ETag": f'"{etag}"'}, content
