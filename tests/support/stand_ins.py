"""Handlers that make a FlakyServer speak enough of S3 and of the Hugging Face Hub.

The real drivers talk to them, and they can fail in ways that a real server will not on request.
"""

import hashlib
import json
import re
from urllib.parse import parse_qs, urlsplit

from support.servers import FileHandler, etag_of


def s3_error(status, code, message="refused"):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return status, {"Content-Type": "application/xml"}, body.encode()


class S3Handler(FileHandler):
    """Buckets are folders. `server.list_fault(prefix)` can fail a page of a listing."""

    do_HEAD = FileHandler.do_GET
    page_size = 2

    def serve(self, name):
        query = {key: values[0] for key, values in parse_qs(urlsplit(self.path).query).items()}
        if "list-type" in query:
            return self._list(name.strip("/"), query)
        if not (self.server.root / name.lstrip("/")).is_file():
            return self.answer(*s3_error(404, "NoSuchKey"))
        return super().serve(name)

    def _list(self, bucket, query):
        prefix, start = query.get("prefix", ""), int(query.get("continuation-token", 0))
        if fault := self.server.list_fault(prefix):
            return self.answer(*fault)
        folder = self.server.root / bucket / prefix
        children = sorted(folder.iterdir()) if folder.is_dir() else []
        stop = start + self.page_size
        page = f"<KeyCount>{len(children[start:stop])}</KeyCount>"
        if stop < len(children):
            page += "<IsTruncated>true</IsTruncated>"
            page += f"<NextContinuationToken>{stop}</NextContinuationToken>"
        for child in children[start:stop]:
            key, status = prefix + child.name, child.stat()
            if child.is_dir():
                page += f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>"
            if child.is_file() or (child / ".marked").exists():
                size = status.st_size if child.is_file() else 0
                page += f"<Contents><Key>{key}</Key><Size>{size}</Size>"
                page += f"<ETag>{etag_of(status)}</ETag></Contents>"
        return self.answer(200, {}, f"<ListBucketResult>{page}</ListBucketResult>".encode())


class HubHandler(FileHandler):
    """The served folder is the dataset owner/data, or owner/name. Any change is a new commit."""

    def serve(self, name):
        root = self.server.root
        if found := re.fullmatch(r"/datasets/owner/\w+/resolve/\w+/(.*)", name):
            return super().serve(found[1])
        if found := re.fullmatch(r"/api/datasets/owner/\w+/tree/\w+/?(.*)", name):
            if not (root / found[1]).is_dir():
                return self.answer(404, {"X-Error-Code": "EntryNotFound"})
            return self._json([self._entry(path) for path in (root / found[1]).iterdir()])
        if found := re.fullmatch(r"/api/datasets/(owner/(?:data|name))(/revision/\w+)?", name):
            # A frozen corpus knows its inputs by a commit that was named in this way.
            files = [path for path in root.rglob("*") if path.is_file()]
            contents = sorted((str(path.relative_to(root)), path.read_bytes()) for path in files)
            commit = hashlib.sha1(repr(contents).encode()).hexdigest()
            return self._json({"id": found[1], "sha": commit})
        return self.answer(401, {"X-Error-Code": "RepoNotFound"})

    def _entry(self, path):
        content = path.read_bytes() if path.is_file() else b""
        return {
            "type": "file" if path.is_file() else "directory",
            "path": str(path.relative_to(self.server.root)),
            "size": len(content),
            "oid": hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest(),
        }

    def _json(self, value):
        return self.answer(200, {"Content-Type": "application/json"}, json.dumps(value).encode())
