# For `cluster/local.sh auto`: Ray's autoscaler, with local processes as nodes.
cluster_name: local
max_workers: 2
idle_timeout_minutes: 0.2
upscaling_speed: 1.0
provider:
  type: external
  module: ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider
  gcs_address: 127.0.0.1:6379 # local.sh substitutes its PORT
  use_node_id_as_ip: true
  disable_node_updaters: true
  disable_launch_config_check: true
head_node_type: ray.head.default
available_node_types:
  ray.head.default: { resources: { CPU: 0 }, node_config: {}, max_workers: 0 }
  cpu: { resources: { CPU: 1, object_store_memory: 500000000 }, node_config: {}, min_workers: 0, max_workers: 2 }

# Ray supplies no defaults for this provider.
auth: {}
docker: {}
file_mounts: {}
cluster_synced_files: []
initialization_commands: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands: []
worker_start_ray_commands: []
