import json
import os
import sys
from pathlib import Path

from tests.support.helpers import run_process

TARGET_COUNT = 41


def test_mutated_files_give_finite_scenes_or_errors_with_file_name(tmp_path):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    process = run_process(sys.executable, Path(__file__).with_name("fuzz.py"), tmp_path, 250, env=environment)
    assert len(json.loads(process.stdout)) == 2 * TARGET_COUNT  # each target had accepted and rejected mutations
