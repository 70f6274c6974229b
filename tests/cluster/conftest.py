"""An S3 server on loopback, and a training job that uses it."""

import contextlib
import json
import secrets
import shutil
import subprocess

import pytest
from pyarrow import fs

from gevlm import ingest
from tests.support.helpers import wait_until
from tests.support.local_cluster import CHECKPOINT_INTERVAL, TRAINING_STEPS
from tests.support.ray_head import find_free_port, kill_process_tree


@pytest.fixture(scope="module")
def bucket_uri(tmp_path_factory):
    """Yield a bucket on a SeaweedFS server. The AWS variables of this process and its children point only to it."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    directory, port, secret_key = tmp_path_factory.mktemp("s3"), find_free_port(), secrets.token_hex(12)
    identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": secret_key}], "actions": ["Admin"]}
    (directory / "users.json").write_text(json.dumps({"identities": [identity]}))
    command = ["weed", "server", "-s3", f"-dir={directory}", "-s3.config=users.json"]
    for component in ("master", "volume", "filer"):
        command += [f"-{component}.port={find_free_port()}", f"-{component}.port.grpc={find_free_port()}"]
    command += [f"-s3.port={port}", f"-s3.port.grpc={find_free_port()}", "-s3.port.iceberg=0"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=32"]
    endpoint_url, log_path = f"http://127.0.0.1:{port}", directory / "log"
    variables = {
        "AWS_ENDPOINT_URL": endpoint_url,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": secret_key,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with pytest.MonkeyPatch.context() as patch, log_path.open("w") as log_file:
        for name, value in variables.items():
            patch.setenv(name, value)
        server = subprocess.Popen(command, cwd=directory, stdout=log_file, stderr=log_file)

        def try_create_bucket():
            assert server.poll() is None, log_path.read_text()
            with contextlib.suppress(OSError):
                fs.S3FileSystem(endpoint_override=endpoint_url, allow_bucket_creation=True).create_dir("runs")
                return True

        try:
            wait_until(try_create_bucket)
            yield "s3://runs"
        finally:
            kill_process_tree(server)


@pytest.fixture(scope="module")
def store_uri(bucket_uri):
    """A store of generated rooms. Tests must not add datasets to it, because that would change training."""
    # There are enough descriptions for several evaluation batches per worker.
    ingest.generate_rooms(f"{bucket_uri}/rooms", rooms=20, descriptions=64, frames=False)
    return f"{bucket_uri}/rooms"


@pytest.fixture(scope="module")
def training_arguments(store_uri, backbone_directory):
    """The arguments of a short deterministic run, except for --out."""
    return [
        *("--store", store_uri, "--backbone", backbone_directory, "--datasets generated/train --precision fp32"),
        *("--steps", TRAINING_STEPS, "--checkpoint-every", CHECKPOINT_INTERVAL, "--packs-per-step 2"),
    ]
