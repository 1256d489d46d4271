"""moto's S3 server on loopback, behind a layer that can fail requests as a real store does."""

import gc
import logging
import threading
from collections import Counter
from typing import NamedTuple

from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.serving import make_server

FAULTS = "500 InternalError", "503 SlowDown", "cut"


class Request(NamedTuple):
    method: str
    key: str
    query: str
    range: str | None


class Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        gc.freeze()  # or every collection walks through all of moto and Ray
        self.requests, self.failed = [], Counter()
        self.fault = lambda request: None
        """Gives a status and a code, "cut" for half a reply, or None."""
        self.message = "try again"
        self._app, self._lock = create_backend_app("s3"), threading.Lock()
        self._store = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._store.create_bucket("bucket", "us-east-1")
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    def put(self, key, content):
        self._store.put_object("bucket", key, content)
        return f"s3://bucket/{key}"

    def objects(self, folder):
        """Everything below a folder, by relative name."""
        keys = self._store.get_bucket("bucket").keys
        return {
            key.removeprefix(f"{folder}/"): keys[key].value
            for key in list(keys)
            if key.startswith(f"{folder}/")
        }

    def visible_files(self, folder):
        return {name: data for name, data in self.objects(folder).items() if "/" not in name}

    def fail_some(self, every):
        """But no request often, so that a client's patience is never a matter of luck."""
        spared = set()

        def fault(request):
            if request.range and ".jsonl" in request.key and not self.failed["cut"]:
                return "cut"
            if len(self.requests) % every or request in spared:
                return None
            spared.add(request)
            return min(FAULTS[: 3 if request.range else 2], key=self.failed.__getitem__)

        self.fault = fault

    def close(self):
        self._server.shutdown()

    def _serve(self, environ, start):
        key = environ["PATH_INFO"].removeprefix("/bucket/")
        request = Request(
            environ["REQUEST_METHOD"], key, environ["QUERY_STRING"], environ.get("HTTP_RANGE")
        )
        with self._lock:  # moto's store is not safe for threads
            self.requests.append(request)
            if fault := self.fault(request):
                self.failed[fault] += 1
            if fault in (None, "cut"):
                body = b"".join(self._app(environ, start))
                return [body[: len(body) // 2] if fault else body]
        status, code = fault.split()
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        start(f"{status} {code}", [("Content-Type", "application/xml")])
        return [f"<Error><Code>{code}</Code><Message>{self.message}</Message></Error>".encode()]
