# A cluster on AWS, for `ray up ray_cluster.yaml`. Change the lines marked CHANGE; docs/cluster.md has the steps.
# Only SSH is exposed. Reach the dashboard and the endpoint through `ray dashboard` and `ray attach -p`.
cluster_name: gevlm
max_workers: 12
idle_timeout_minutes: 5
auth_mode: token # `ray up` copies the token from your machine

provider:
  type: aws
  region: us-west-2 # CHANGE to your bucket's region
  cache_stopped_nodes: false # a stopped node still incurs EBS charges
auth:
  ssh_user: ubuntu

docker:
  image: YOUR_ACCOUNT.dkr.ecr.us-west-2.amazonaws.com/gevlm:latest # CHANGE to the image that you pushed
  container_name: gevlm
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    # On a GPU node Ray adds --runtime=nvidia, which exposes no GPU without this. `--gpus all` would fail on CPU nodes.
    - --env NVIDIA_VISIBLE_DEVICES=all

# Runs on each node before the image is pulled. The registry and the bucket are accessed with the node's IAM role.
initialization_commands:
  - >- # CHANGE the region and the account, or remove this for a public image
    aws ecr get-login-password --region us-west-2 |
    docker login --username AWS --password-stdin YOUR_ACCOUNT.dkr.ecr.us-west-2.amazonaws.com

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 } # it runs drivers, and merges LoRA into a 7B model at the end of a run
    node_config:
      InstanceType: r6i.2xlarge
      # AWS's latest Deep Learning Base AMI, with Docker and NVIDIA's container toolkit. CUDA 13 requires driver 580 or
      # later, which Ray's default Ubuntu 18.04 image lacks.
      ImageId: &ami resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile: { Name: gevlm-head } # from cluster/aws-roles.yaml; Ray's default cannot pass a role to workers
      BlockDeviceMappings: &disk
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 200, VolumeType: gp3, Encrypted: true } }
  annotation:
    max_workers: 8
    resources: { CPU: 16 }
    node_config:
      InstanceType: c6i.4xlarge
      InstanceMarketOptions: { MarketType: spot } # responses are cached, so preemption loses none
      BlockDeviceMappings: *disk
      ImageId: *ami
      IamInstanceProfile: &role { Name: gevlm-worker }
  training: # 8 A100s of 40 GB
    max_workers: 1
    resources: { CPU: 96, GPU: 8, training: 8 }
    node_config:
      InstanceType: p4d.24xlarge
      BlockDeviceMappings: *disk
      ImageId: *ami
      IamInstanceProfile: *role
  serving: # one L4 of 24 GB
    max_workers: 3
    resources: { CPU: 8, GPU: 1, serving: 1 }
    node_config:
      InstanceType: g6.2xlarge
      BlockDeviceMappings: *disk
      ImageId: *ami
      IamInstanceProfile: *role

setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
