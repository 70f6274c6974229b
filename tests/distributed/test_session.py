import subprocess
import sys


def test_session_cleanup_keeps_the_resource_tracker_of_multiprocessing():
    script = """
import multiprocessing, os, subprocess
from gevlm.distributed import session

os.environ[session._SESSION_ID_VARIABLE] = session_id = f"test-{os.getpid()}"
lock = multiprocessing.get_context("spawn").Lock()  # starts the tracker, as a tqdm progress bar does
worker = subprocess.Popen(["sleep", "60"])
session._kill_session_processes(session_id)
assert worker.poll() is not None
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stderr == ""
