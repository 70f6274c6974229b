"""`gevlm annotate` as a subprocess that is interrupted or fails."""

import json
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.helpers import GEVLM_COMMAND, run_process
from tests.support.mock_chat_server import MockChatServer, make_error
from tests.support.ray_head import kill_process_tree

pytestmark = pytest.mark.cluster
CONCURRENCY = 4


def build_command(store, server):
    options = ["--model", "gpt-4o", "--base-url", server.url, "--concurrency", str(CONCURRENCY), "--json"]
    return [*GEVLM_COMMAND, "annotate", "--store", store.location, *options]


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGINT])
def test_rerun_after_signal_repeats_no_cached_request(small_store, create_oracle, stop_signal):
    with MockChatServer(create_oracle(small_store), latency=0.3) as server:
        driver = subprocess.Popen(build_command(small_store, server))
        while len(server.calls) < 20:
            assert driver.poll() is None
            time.sleep(0.02)
        if stop_signal == signal.SIGKILL:
            kill_process_tree(driver)
        else:
            driver.send_signal(stop_signal)
            assert driver.wait(60) == 130
        lost_count = len(server.calls) - len(list(Path(small_store.location, "replies").rglob("*.json")))
        report = json.loads(run_process(*build_command(small_store, server)).stdout)
    assert lost_count <= (CONCURRENCY if stop_signal == signal.SIGKILL else 0)
    assert len(server.calls) - len({call.messages_digest for call in server.calls}) == lost_count
    keys = [json.loads(line)["key"] for line in Path(report["folder"], "rows.jsonl").read_text().splitlines()]
    assert keys == [example.key for example in small_store.read_examples("generated/train")]


def test_invalid_api_key_exits_without_a_traceback(small_store):
    with MockChatServer(lambda _: make_error(401, "invalid_api_key")) as server:
        process = subprocess.run(build_command(small_store, server), capture_output=True, text=True, timeout=300)
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert "API key" in process.stderr.splitlines()[-1]
    assert len(server.calls) <= CONCURRENCY
