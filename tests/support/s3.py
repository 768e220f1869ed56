"""An S3 server on loopback, whose answers a test can hold back or replace."""

import logging
import threading
import uuid
from contextlib import contextmanager

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server


class Bucket:
    def __init__(self):
        self.name = f"bucket-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self.name}"
        # It is given each request's method and path, and may return a status to answer with.
        self.intercept = lambda method, path: None
        self.takes_bulk_deletes = True  # older MinIO servers refuse those that botocore now sends
        self._moto = DomainDispatcherApplication(create_backend_app)

    def __call__(self, environ, start_response):
        status = self.intercept(environ["REQUEST_METHOD"], environ["PATH_INFO"])
        if environ["QUERY_STRING"] == "delete" and not self.takes_bulk_deletes:
            status = 400
        if not status:
            return self._moto(environ, start_response)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        code = {403: "AccessDenied", 400: "InvalidRequest"}[status]
        start_response(f"{status} {code}", [("Content-Type", "application/xml")])
        if environ["REQUEST_METHOD"] == "HEAD":
            return []
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]

    def files(self, prefix):
        self.store.invalidate_cache()
        root = f"{self.name}/{prefix}/"
        return sorted(path.removeprefix(root) for path in self.store.find(root))


@contextmanager
def serve_bucket(monkeypatch):
    import s3fs

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    bucket = Bucket()
    server = make_server("127.0.0.1", 0, bucket, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    bucket.store = s3fs.S3FileSystem(skip_instance_cache=True)
    bucket.store.mkdir(bucket.name)
    try:
        yield bucket
    finally:
        server.shutdown()
        s3fs.S3FileSystem.clear_instance_cache()
