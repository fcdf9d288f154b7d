# A cluster on AWS for `ray up cluster.yaml`, run from this folder. See docs/deployment.md.
# Create the stack in docs/aws-stack.yaml first. It has the launch template and the role that are named below.
cluster_name: forerun
auth_mode: token
max_workers: 10
upscaling_speed: 1.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # a stopped node's disk would still be billed

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:  # has the supervisor, the log actors and the routers
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      # Ray's default image is Ubuntu 18.04, which gets no more security fixes.
      ImageId: &image resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      # It sets SecurityGroupIds. Without those, Ray makes a group that opens SSH to everyone.
      LaunchTemplate: &template {LaunchTemplateName: forerun-node, Version: $Latest}
      # Without a profile, Ray gives the head all of EC2 and S3.
      IamInstanceProfile: {Name: forerun-head}
      MetadataOptions: &metadata {HttpTokens: required}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 256, VolumeType: gp3, Encrypted: true}
  worker:
    min_workers: 0
    max_workers: 10
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: *image
      LaunchTemplate: *template
      MetadataOptions: *metadata
      BlockDeviceMappings: *disk

# Only the package is copied, so no store or secret in this folder reaches the nodes.
file_mounts:
  ~/forerun-source/pyproject.toml: pyproject.toml
  ~/forerun-source/README.md: README.md
  ~/forerun-source/forerun: forerun
  ~/forerun-source/actors: actors
  ~/forerun-source/storage: storage
  ~/forerun-source/workflows: workflows
rsync_exclude: ["**/__pycache__"]

# Every node needs the same Ray and Python. Add the packages that your steps import.
setup_commands:
  - cloud-init status --wait || true  # until then, the package lists may be locked
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=300 install -y python3-pip
  - python3 -m pip install --target ~/uv uv
  - ~/uv/bin/uv venv --allow-existing --python 3.12 ~/venv
  - >-
    ~/uv/bin/uv pip install --python ~/venv --compile-bytecode --reinstall-package forerun
    "ray[default]==2.61.0" boto3 "$HOME/forerun-source[postgres]"
  - grep -q venv/bin ~/.bashrc || echo 'export PATH="$HOME/venv/bin:$PATH"' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

# Reach the dashboard through `ray dashboard cluster.yaml`, which opens an SSH tunnel.
# With no address for usage reports, Ray doesn't post that they are off.
# At Ray's usual niceness, the workers that are starting on a busy node would hold up the engine's actors.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_worker_niceness=0 RAY_USAGE_STATS_REPORT_URL=
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
