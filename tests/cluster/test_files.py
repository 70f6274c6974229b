"""Validate the cluster configuration files against their tools' schemas."""

import os
import shlex
from pathlib import Path

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

from gevlm.cli.common import parse_arguments
from gevlm.distributed.resources import SERVING_RESOURCE, TRAINING_RESOURCE
from gevlm.train.config import TrainConfig
from serve_app.config import ServeConfig
from tests.support.helpers import REPOSITORY_ROOT


def read_yaml(name):
    return yaml.safe_load((REPOSITORY_ROOT / name).read_text())


def test_aws_config_is_valid_and_binds_dashboard_to_loopback():
    config = prepare_config(read_yaml("ray_cluster.yaml"))
    validate_config(config)
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    node_types = config["available_node_types"]
    assert (
        TRAINING_RESOURCE in node_types["training"]["resources"]
        and SERVING_RESOURCE in node_types["serving"]["resources"]
    )


def test_manifests_use_valid_gevlm_options():
    command = shlex.split(read_yaml("cluster/kuberay/rayjob.yaml")["spec"]["entrypoint"])
    assert parse_arguments(TrainConfig, command[2:], "train").recipe == "paper"
    for config in (
        yaml.safe_load(read_yaml("cluster/kuberay/rayservice.yaml")["spec"]["serveConfigV2"]),
        read_yaml("cluster/serve.yaml"),
    ):
        (application,) = ServeDeploySchema.model_validate(config).applications
        assert ServeConfig(**application.args).model.endswith("/model")


def forbid_unknown_fields(schema):
    """Return `schema` with unknown fields forbidden, because Kubernetes would silently drop them."""
    if not isinstance(schema, dict):
        return schema
    strict_schema = {key: forbid_unknown_fields(value) for key, value in schema.items()}
    return (
        strict_schema | {"additionalProperties": False}
        if schema.get("type") == "object" and "properties" in schema
        else strict_schema
    )


@pytest.mark.skipif("KUBERAY_CRDS" not in os.environ, reason="KUBERAY_CRDS is not set")
@pytest.mark.parametrize("kind", ["raycluster", "rayjob", "rayservice"])
def test_manifests_match_kuberay_schemas(kind):
    definition = yaml.load(Path(os.environ["KUBERAY_CRDS"], f"ray.io_{kind}s.yaml").read_text(), yaml.CSafeLoader)
    (schema,) = (
        version["schema"]["openAPIV3Schema"] for version in definition["spec"]["versions"] if version["name"] == "v1"
    )
    jsonschema.validate(read_yaml(f"cluster/kuberay/{kind}.yaml"), forbid_unknown_fields(schema))
