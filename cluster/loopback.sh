# Sourced by head.sh and local.sh: binds Ray to loopback, and disables its usage statistics.

export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0  # makes 127.0.0.1 the node's address, on Linux too
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled: RAY_GRAFANA_HOST=${RAY_GRAFANA_HOST:-DISABLED}
export GLOO_SOCKET_IFNAME=$([ "$(uname)" = Darwin ] && echo lo0 || echo lo)
export RAY_worker_niceness=0  # at Ray's default of 15, any other busy process starves the workers

# Use the same token as this user's `ray` commands. It is generated in ~/.ray if it does not exist.
RAY_AUTH_TOKEN=${RAY_AUTH_TOKEN:-$(ray get-auth-token --generate)}
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN

# Ray queries cloud metadata endpoints unless this file exists in its home directory, so use a separate HOME.
export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache}
export HOME=$XDG_CACHE_HOME/gevlm/ray-home
mkdir -p "$HOME"
echo '{}' > "$HOME/ray_bootstrap_config.yaml"

# Use ephemeral ports, because other nodes on this machine may have bound the default ones.
RAY_START_ARGUMENTS=(start --block --node-ip-address=127.0.0.1 --disable-usage-stats
  --dashboard-agent-listen-port=0 --min-worker-port=0 --max-worker-port=0)
