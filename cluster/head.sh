#!/usr/bin/env bash
# Starts a Ray head node and its dashboard on loopback. Ctrl-C stops it. Options are passed to `ray start`.
set -euo pipefail
cd "$(dirname "$0")/.."  # `ray job submit jobs/annotate.py` runs in the head's working directory
source cluster/loopback.sh
exec ray "${RAY_START_ARGUMENTS[@]}" --head --dashboard-host=127.0.0.1 "$@"
