"""`ray up ray_cluster.yaml` and the autoscaler's AWS provider, against moto on loopback and a recording `ssh`."""

import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest
from botocore.client import BaseClient
from moto.server import ThreadedMotoServer
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.instance_manager.ray_installer import RayInstaller

from tests.support.helpers import REPOSITORY_ROOT, run_process
from tests.support.ray_head import BIN_DIRECTORY

pytestmark = pytest.mark.cluster
REGISTRY = "YOUR_ACCOUNT.dkr.ecr.us-west-2.amazonaws.com"
AMI = "resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"


def pop_recorded_commands(directory):
    commands = list(map(json.loads, (directory / "commands.jsonl").read_text().splitlines()))
    (directory / "commands.jsonl").unlink()
    return commands


def find_command(commands, text):
    return next(command for command in commands if text in command)


@pytest.fixture(scope="module")
def aws_account(tmp_path_factory):
    """Yield a moto account with the IAM roles deployed and the head node launched. No request leaves loopback."""
    directory, server = tmp_path_factory.mktemp("aws"), ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    for name in ("ssh", "rsync"):
        (directory / name).symlink_to(Path(__file__).with_name("record_command.py"))
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_AUTH_"))]:
            patch.delenv(name)
        variables = {
            "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-west-2",
            "RAY_USAGE_STATS_ENABLED": "0",
            "HOME": str(directory),
            "PATH": os.pathsep.join([str(directory), str(BIN_DIRECTORY), os.environ["PATH"]]),
            "COMMAND_LOG_DIRECTORY": str(directory),
            "NODE_HAS_GPU": "0",
        }
        for name, value in variables.items():
            patch.setenv(name, value)
        session = boto3.Session()
        session.client("cloudformation").create_stack(
            StackName="gevlm",
            TemplateBody=(REPOSITORY_ROOT / "cluster/aws-roles.yaml").read_text(),
            Parameters=[{"ParameterKey": "Bucket", "ParameterValue": "scans"}],
            Capabilities=["CAPABILITY_NAMED_IAM"],
        )
        run_process(BIN_DIRECTORY / "ray", "up", "--yes", "--no-config-cache", REPOSITORY_ROOT / "ray_cluster.yaml")
        yield SimpleNamespace(directory=directory, session=session, head_commands=pop_recorded_commands(directory))
    server.stop()


def get_instance(aws_account, node_type):
    filters = [{"Name": "tag:ray-user-node-type", "Values": [node_type]}]
    (instance,) = aws_account.session.resource("ec2").instances.filter(Filters=filters)
    return instance


def get_role(aws_account, instance):
    profile_name = instance.iam_instance_profile["Arn"].rpartition("/")[2]
    (role,) = aws_account.session.resource("iam").InstanceProfile(profile_name).roles
    return role


def get_permissions(role):
    """Return the resource of each action that the policies of `role` allow."""
    return {
        action: statement["Resource"]
        for policy in role.attached_policies.all()
        for statement in policy.default_version.document["Statement"]
        for action in ([statement["Action"]] if isinstance(statement["Action"], str) else statement["Action"])
    }


def assert_container_starts(commands, has_gpu):
    docker_run = find_command(commands, "docker run")
    assert "--env NVIDIA_VISIBLE_DEVICES=all" in docker_run and f"{REGISTRY}/gevlm:latest" in docker_run
    assert ("--runtime=nvidia" in docker_run, "--gpus" in docker_run) == (has_gpu, False)
    assert ".ray/auth_token" in docker_run and "RAY_AUTH_MODE=token" in docker_run
    login, pull = find_command(commands, f"--password-stdin {REGISTRY}"), find_command(commands, "docker pull")
    assert commands.index(login) < commands.index(pull) < commands.index(docker_run)


def test_roles_template_passes_cfn_lint():
    assert run_process(BIN_DIRECTORY / "cfn-lint", REPOSITORY_ROOT / "cluster/aws-roles.yaml").stdout.strip() == ""


def test_ray_up_launches_head_with_head_instance_profile(aws_account):
    head = get_instance(aws_account, "head")
    assert (head.image_id, head.iam_instance_profile["Arn"].rpartition("/")[2]) == (AMI, "gevlm-head")
    assert_container_starts(aws_account.head_commands, has_gpu=False)
    assert "--dashboard-host=127.0.0.1" in find_command(aws_account.head_commands, "ray start --head")
    (group,) = (aws_account.session.resource("ec2").SecurityGroup(group["GroupId"]) for group in head.security_groups)
    assert [rule["FromPort"] for rule in group.ip_permissions if rule["IpRanges"]] == [22]


@pytest.mark.parametrize(
    ("node_type", "instance_type", "has_gpu"),
    [("annotation", "c6i.4xlarge", False), ("training", "p4d.24xlarge", True), ("serving", "g6.2xlarge", True)],
)
def test_head_launches_each_worker_type_within_its_policy(aws_account, monkeypatch, node_type, instance_type, has_gpu):
    monkeypatch.setenv("NODE_HAS_GPU", str(int(has_gpu)))
    head_config = json.loads((aws_account.directory / "ray_bootstrap_config.yaml").read_text())
    config, api_calls, make_api_call = AutoscalingConfig(head_config), set(), BaseClient._make_api_call

    def record_api_call(client, operation, parameters):
        api_calls.add(f"{client.meta.service_model.service_name}:{operation}")
        return make_api_call(client, operation, parameters)

    with monkeypatch.context() as patch:
        patch.setattr(BaseClient, "_make_api_call", record_api_call)
        provider = AWSNodeProvider(head_config["provider"], head_config["cluster_name"])
        tags = {"ray-node-type": "worker", "ray-user-node-type": node_type}
        (instance_id,) = provider.create_node(config.get_cloud_node_config(node_type), tags, 1)
        assert instance_id in provider.non_terminated_nodes({})
        instance = SimpleNamespace(instance_type=node_type, cloud_instance_id=instance_id)
        RayInstaller(provider, config).install_ray(instance, "10.0.0.1")
        patch.undo()
        worker = get_instance(aws_account, node_type)
        assert (worker.image_id, worker.instance_type) == (AMI, instance_type)
        worker_role = get_role(aws_account, worker)
        patch.setattr(BaseClient, "_make_api_call", record_api_call)
        provider.terminate_node(instance_id)

    commands = pop_recorded_commands(aws_account.directory)
    assert_container_starts(commands, has_gpu)
    ray_start = find_command(commands, "ray start --address")
    assert bool(re.search(rf"RAY_OVERRIDE_RESOURCES=\S*{node_type}", ray_start)) == has_gpu
    head_permissions = get_permissions(get_role(aws_account, get_instance(aws_account, "head")))
    assert {"ec2:RunInstances", "ec2:TerminateInstances"} <= api_calls <= head_permissions.keys()
    assert head_permissions["iam:PassRole"] == worker_role.arn
    worker_permissions = get_permissions(worker_role)
    assert {action.partition(":")[0] for action in worker_permissions} == {"s3", "ecr"}
    assert worker_permissions["s3:PutObject"] == "arn:aws:s3:::scans/*"
