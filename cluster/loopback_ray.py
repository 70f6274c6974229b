"""The `ray` command that local.sh uses to start worker nodes on loopback."""

from gevlm.distributed.ray_compat import run_multi_node_loopback_cli

if __name__ == "__main__":
    run_multi_node_loopback_cli()
