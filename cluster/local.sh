#!/usr/bin/env bash
# Starts a local cluster and its dashboard: a head node with no CPUs, and NODES one-core nodes. Ctrl-C stops them all.
#
#   cluster/local.sh [NODES | auto] [options for the head's `ray start`]
#
# With `auto`, the autoscaler adds and removes nodes. Environment variables:
#   AUTOSCALING_CONFIG  the autoscaler's config (default: cluster/local-autoscaling.yaml)
#   PORT                the head node's GCS port (default: 6379)
#   WRAP                a wrapper that starts each node, called as `WRAP NODE_INDEX COMMAND...`
set -euo pipefail
cd "$(dirname "$0")/.."
source cluster/loopback.sh
node_count=${1:-2} port=${PORT:-6379} memory_option=--object-store-memory=500000000
shift || true

# Each node is a process group, so all of its processes can be signalled without affecting another Ray cluster.
set -m
process_groups=() log_directory=$(mktemp -d)
export PYTHONUNBUFFERED=1
signal_nodes() {  # succeeds if any process received the signal $1
  local group status=1
  for group in "${process_groups[@]}"; do kill -"$1" -- -"$group" 2>/dev/null && status=0; done
  return $status
}
stop_nodes() {
  trap '' INT TERM
  for signal in TERM KILL; do
    signal_nodes "$signal" || break
    for _ in {1..10}; do signal_nodes 0 && sleep 0.2; done  # wait up to 2 seconds for the processes to exit
  done
  rm -r "$log_directory"
}
trap stop_nodes EXIT
trap exit INT TERM
start_node() {
  local index=$1
  shift
  ${WRAP:+"$WRAP" "$index"} "$@" "$memory_option" </dev/null &>"$log_directory/$index" &
  process_groups+=($!)
  # Wait for startup, because nodes that start concurrently can select the same socket.
  until grep -qs "Ray runtime started" "$log_directory/$index"; do
    kill -0 $! 2>/dev/null || { cat "$log_directory/$index" >&2; exit 1; }
    sleep 0.5
  done
}

if [ "$node_count" = auto ]; then
  export RAY_FAKE_CLUSTER=1 AUTOSCALER_UPDATE_INTERVAL_S=1
  # Version 2 of the autoscaler, as on AWS and Kubernetes. It requires the fake provider's id for the head node.
  export RAY_enable_autoscaler_v2=${RAY_enable_autoscaler_v2:-1} RAY_NODE_TYPE_NAME=ray.head.default
  export RAY_CLOUD_INSTANCE_ID=fffffffffffffffffffffffffffffffffffffffffffffffffff00000
  sed "s/:6379/:$port/" "${AUTOSCALING_CONFIG:-cluster/local-autoscaling.yaml}" >"$log_directory/autoscaling.yaml"
  set -- --autoscaling-config="$log_directory/autoscaling.yaml" "$@"
  node_count=0
fi
# By default every node would claim all GPUs. Assign none to the head, and one to each node until none remain.
gpu_ids=$(nvidia-smi --query-gpu=index --format=csv,noheader 2>/dev/null) || gpu_ids=
gpu_ids=${gpu_ids:+${CUDA_VISIBLE_DEVICES-$gpu_ids}}
gpus=(${gpu_ids//,/ })
start_node 0 ray "${RAY_START_ARGUMENTS[@]}" --head --port="$port" --dashboard-host=127.0.0.1 --num-cpus=0 --num-gpus=0 "$@"
for ((index = 1; index <= node_count; index++)); do
  export CUDA_VISIBLE_DEVICES=${gpus[index - 1]:-}
  start_node "$index" python "$PWD/cluster/loopback_ray.py" "${RAY_START_ARGUMENTS[@]}" --address=127.0.0.1:"$port" \
    --num-cpus=1 --num-gpus=$((index <= ${#gpus[@]}))
done
echo "The cluster is up, with its dashboard at $(grep -A1 "view the dashboard" "$log_directory/0" | grep -o '127.0.0.1:[0-9]*')"
wait "${process_groups[0]}"
