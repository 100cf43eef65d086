"""An S3 server on loopback. A test module imports both fixtures, and its tests ask for `s3`."""

import threading
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest


@dataclass
class Bucket:
    name: str
    client: object
    requests: list
    """The method and path of each request that the server has had during this test, from any process."""

    @property
    def url(self):
        return f"s3://{self.name}"

    def upload(self, folder, prefix):
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            self.client.put_object(Bucket=self.name, Key=f"{prefix}/{file.relative_to(folder)}", Body=file.read_bytes())
        return f"{self.url}/{prefix}"

    def keys(self):
        return sorted(item["Key"] for item in self.client.list_objects_v2(Bucket=self.name).get("Contents", []))

    def downloads(self):
        return [path.removeprefix(f"/{self.name}/") for method, path in self.requests if method == "GET"]


@pytest.fixture(scope="session")
def s3_server():
    """The server's address, and its log of requests."""
    from moto.server import create_backend_app
    from werkzeug.serving import WSGIRequestHandler, make_server

    requests = []

    class Handler(WSGIRequestHandler):
        def log_request(self, *_):
            requests.append((self.command, self.path))

    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True, request_handler=Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.port}", requests
    server.shutdown()


def s3_environment(address):
    """Points boto3, Composer and Streaming at `address` alone. Ranks from `run_ranks` must set these themselves."""
    return {
        **dict.fromkeys(("S3_ENDPOINT_URL", "AWS_ENDPOINT_URL"), address),
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), "/dev/null"),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An empty bucket, with this process's environment set to reach it."""
    import boto3

    address, requests = s3_server
    for name, value in s3_environment(address).items():
        monkeypatch.setenv(name, value)
    for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    bucket = Bucket(f"bucket-{uuid.uuid4().hex}", boto3.Session().client("s3", endpoint_url=address), requests)
    bucket.client.create_bucket(Bucket=bucket.name)
    requests.clear()
    return bucket
