#!/usr/bin/env python3
"""A mock of `ssh` and `rsync` that logs the command and prints the output of a new Deep Learning AMI instance."""

import json
import os
import shutil
import sys
from pathlib import Path

log_directory, command = Path(os.environ["COMMAND_LOG_DIRECTORY"]), " ".join(sys.argv[1:])
with (log_directory / "commands.jsonl").open("a") as log:
    print(json.dumps(command), file=log)
if Path(sys.argv[0]).name == "rsync":
    if sys.argv[-1].endswith("ray_bootstrap_config.yaml"):
        shutil.copy(sys.argv[-2], log_directory / "ray_bootstrap_config.yaml")
    sys.exit()
outputs = {
    "command -v docker": "/usr/bin/docker",
    ".State.Running": "false",
    ".Config.Env": "[]",
    ".Runtimes": "map[nvidia:{nvidia-container-runtime []} runc:{runc []}]",
    "/proc/meminfo": "MemAvailable: 60000000 kB",
    "printenv HOME": "/root",
}
print(next((output for pattern, output in outputs.items() if pattern in command), ""))
sys.exit("nvidia-smi" in command and os.environ["NODE_HAS_GPU"] == "0")
