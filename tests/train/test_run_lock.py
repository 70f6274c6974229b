"""Two jobs never share a run's directory."""

import signal
import threading

import pytest
from filelock import Timeout

from gevlm.io.filesystem import Directory
from gevlm.train import run_lock
from gevlm.train.run_lock import acquire_lease, lock_run


@pytest.fixture
def run_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(run_lock, "LEASE_RENEWAL_SECONDS", 0.03)
    return Directory.from_location(tmp_path / "run")


def test_second_job_on_a_local_run_is_rejected(run_directory, run_failing_command, store_directory, backbone_directory):
    options = ["--store", store_directory, "--out", run_directory.path, "--backbone", backbone_directory]
    with lock_run(run_directory, "RUN"):
        assert "another job is training" in run_failing_command("train", *options)
    assert run_directory.list_names() == []


def test_live_lease_rejects_a_second_job_until_it_is_released(run_directory):
    with acquire_lease(run_directory), pytest.raises(Timeout), acquire_lease(run_directory):
        pass
    with acquire_lease(run_directory):
        assert len((run_directory / ".leases").list_names()) == 1


def test_lease_of_a_killed_job_expires(run_directory, monkeypatch):
    monkeypatch.setattr(run_lock, "LEASE_TIMEOUT_SECONDS", 0.1)
    (run_directory / ".leases").write("killed", b"")
    with acquire_lease(run_directory):
        assert not (run_directory / ".leases").contains("killed")


def test_job_that_loses_its_lease_is_interrupted(run_directory, monkeypatch):
    sent_signals, interrupted, lease_directory = [], threading.Event(), run_directory / ".leases"

    def record_signal(process_id, signal_number):
        sent_signals.append(signal_number)
        interrupted.set()

    monkeypatch.setattr(run_lock, "LEASE_RENEWAL_SECONDS", 0.5)
    monkeypatch.setattr(run_lock.os, "kill", record_signal)
    with acquire_lease(run_directory):
        while not interrupted.wait(0.1):  # a concurrent renewal may recreate the file
            for lease_id in lease_directory.list_names():
                lease_directory.delete(lease_id)
    assert sent_signals == [signal.SIGINT]
