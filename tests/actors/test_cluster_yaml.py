"""Ray's own AWS provider, given `cluster.yaml` and a stand-in for EC2. Nothing leaves the process."""

import re

import pytest
import yaml
from botocore.client import BaseClient
from botocore.validate import validate_parameters
from paths import ROOT
from ray.autoscaler._private.aws import config as aws_config
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

STACK = yaml.safe_load((ROOT / "docs/aws-stack.yaml").read_text())
PARTS = {name: each["Properties"] for name, each in STACK["Resources"].items()}
STATEMENTS = PARTS["HeadRole"]["Policies"][0]["PolicyDocument"]["Statement"]

SUBNET = {"SubnetId": "subnet-1", "VpcId": "vpc-1", "State": "available", "AvailabilityZone": "a"}
INSTANCE = {"InstanceId": "i-1", "State": {"Name": "pending"}, "Tags": []}
TEMPLATE = dict.fromkeys(PARTS["NodeTemplate"]["LaunchTemplateData"], ("sg-1",))
ANSWERS = {
    "DescribeLaunchTemplateVersions": lambda: {
        "LaunchTemplateVersions": [{"LaunchTemplateData": {**TEMPLATE}}]
    },
    "DescribeSecurityGroups": lambda: {"SecurityGroups": [{"GroupId": "sg-1", "VpcId": "vpc-1"}]},
    "DescribeSubnets": lambda: {"Subnets": [{**SUBNET, "MapPublicIpOnLaunch": True}]},
    "DescribeInstances": lambda: {"Reservations": [{"Instances": [INSTANCE]}]},
    "RunInstances": lambda: {"Instances": [INSTANCE]},
    "CreateTags": dict,
    "TerminateInstances": dict,
}


@pytest.fixture
def calls(monkeypatch):
    """Any other call, such as one that makes a role or opens a port, fails the test."""

    def answer(client, operation, parameters):
        validate_parameters(parameters, client.meta.service_model.operation_model(operation).input_shape)
        made.append((operation, parameters))
        return ANSWERS[operation]()

    made = []
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(BaseClient, "_make_api_call", answer)
    return made


def test_ray_adds_no_default_of_its_own_and_the_head_s_role_fits_its_calls(calls):
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    config["provider"]["aws_credentials"] = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    config["auth"]["ssh_private_key"] = "none"
    for each in config["available_node_types"].values():
        each["node_config"]["KeyName"] = "none"
    config = aws_config.bootstrap_aws(config)
    head, worker = (config["available_node_types"][name]["node_config"] for name in ("head", "worker"))
    for node in (head, worker):
        assert node["ImageId"] not in aws_config.DEFAULT_AMI.values()
        assert node["LaunchTemplate"]["LaunchTemplateName"] == PARTS["NodeTemplate"]["LaunchTemplateName"]
        assert node["SecurityGroupIds"] == ("sg-1",)
    assert head["IamInstanceProfile"] == {"Name": PARTS["HeadProfile"]["InstanceProfileName"]}
    assert "IamInstanceProfile" not in worker

    calls.clear()
    provider = AWSNodeProvider(config["provider"], config["cluster_name"])
    provider.create_node(worker, {}, 1)
    (node,) = provider.non_terminated_nodes({})
    provider.set_node_tags(node, {"ray-node-status": "up-to-date"})
    provider.terminate_nodes([node])
    allowed = {action for each in STATEMENTS for action in each["Action"]}
    assert allowed == {f"ec2:{operation}" for operation, _ in calls} | {"ssm:GetParameters"}
    tag = {"Key": "ray-cluster-name", "Value": STACK["Parameters"]["ClusterName"]["Default"]}
    assert tag in dict(calls)["RunInstances"]["TagSpecifications"][0]["Tags"]


def test_ssh_can_t_be_opened_to_everyone():
    (rule,) = PARTS["Firewall"]["SecurityGroupIngress"]
    addresses = STACK["Parameters"][rule["CidrIp"]["Ref"]]
    assert "Default" not in addresses
    ranges = ["0.0.0.0/0", "0.0.0.0/1", "::/0", "203.0.113.7/32"]
    assert [each for each in ranges if re.fullmatch(addresses["AllowedPattern"], each)] == ranges[-1:]
