#!/usr/bin/env bash
# isolate_node.sh NODE_INDEX COMMAND...
# Runs a node in a mount namespace, with working, temporary, home and cache directories that no other node can access.
set -euo pipefail
node_directory=$CLUSTER_DIRECTORY/node-$1 mount_point=$CLUSTER_DIRECTORY/private
shift
mkdir -p "$node_directory/tmp"
cp -r "$mount_point/." "$node_directory"
export RAY_TMPDIR=${RAY_TMPDIR:-/tmp} TMPDIR=$mount_point/tmp  # Ray's Unix sockets require a short path
exec unshare -rm bash -c 'mount --bind "$1" "$2" && cd "$2" && exec "${@:3}"' \
  isolate_node "$node_directory" "$mount_point" "$@"
