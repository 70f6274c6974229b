"""Training after the loss of a node. The test cannot share test_nodes.py's cluster, because it removes a node."""

import pytest

from tests.support.helpers import wait_until
from tests.support.local_cluster import list_names, read_run_losses, start_local_cluster

pytestmark = pytest.mark.cluster


def test_training_finishes_with_one_worker_after_node_is_killed(tmp_path, training_arguments, bucket_uri):
    reference_run_uri, run_uri = f"{bucket_uri}/reference", f"{bucket_uri}/node-failure"
    with start_local_cluster(tmp_path, 2, isolate_nodes=True) as cluster:
        cluster.run_job("train", *training_arguments, "--out", reference_run_uri, "--workers 2")
        wait_until(lambda: not cluster.find_processes("RayTrainWorker"))
        job_id = cluster.submit_job("train", *training_arguments, "--out", run_uri, "--workers 2")
        cluster.wait_during_job(job_id, lambda: cluster.find_processes("RayTrainWorker"))
        wait_until(lambda: list_names(f"{run_uri}/checkpoints"), 600, poll_interval=0.05)
        ancestors = cluster.find_processes("RayTrainWorker")[0].parents()  # both workers may be on one node
        node = next(process for process in reversed(cluster.find_processes("--num-cpus=1")) if process in ancestors)
        for process in [*node.children(recursive=True), node]:
            process.kill()
        assert "Resuming from the last checkpoint with 1 workers" in cluster.wait_for_job(job_id)
    assert read_run_losses(run_uri) == pytest.approx(read_run_losses(reference_run_uri), abs=1e-3)
