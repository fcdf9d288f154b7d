AWSTemplateFormatVersion: "2010-09-09"
Description: The firewall, the launch template and the head's role that cluster.yaml names.

Parameters:
  SshFrom:
    Description: The addresses that may use SSH, such as 203.0.113.7/32. At most a /16.
    Type: String
    AllowedPattern: '(\d{1,3}\.){3}\d{1,3}/(1[6-9]|2\d|3[0-2])'
  Vpc:
    Type: AWS::EC2::VPC::Id
  ClusterName:
    Description: The cluster_name in cluster.yaml.
    Type: String
    Default: forerun

Resources:
  Firewall:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: Forerun nodes
      VpcId: {Ref: Vpc}
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshFrom}}

  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {Ref: Firewall}
      SourceSecurityGroupId: {Ref: Firewall}
      IpProtocol: "-1"

  NodeTemplate:
    Type: AWS::EC2::LaunchTemplate
    Properties:
      LaunchTemplateName: forerun-node
      LaunchTemplateData:
        SecurityGroupIds: [{Ref: Firewall}]

  # Steps that run on the head have this role too. It can't pass a role on, so workers have none.
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: SeeInstances  # AWS can't narrow this to some instances.
                Effect: Allow
                Action: ["ec2:DescribeInstances"]
                Resource: "*"
              - Sid: FindTheImage
                Effect: Allow
                Action: ["ssm:GetParameters"]
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:ssm:${AWS::Region}::parameter/aws/service/canonical/*"}
              - Sid: LaunchBehindTheFirewall
                Effect: Allow
                Action: ["ec2:RunInstances"]
                Resource:
                  - "Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:security-group/${Firewall}"
                  - "Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:launch-template/${NodeTemplate}"
                  - "Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:subnet/*"
                  - "Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*"
                  - "Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:volume/*"
                  - "Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:key-pair/*"
                  - "Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}::image/*"
              - Sid: LaunchOnlyIntoThisCluster
                Effect: Allow
                Action: ["ec2:RunInstances"]
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition:
                  StringEquals: {"aws:RequestTag/ray-cluster-name": {Ref: ClusterName}}
              - Sid: TagAtLaunch
                Effect: Allow
                Action: ["ec2:CreateTags"]
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition:
                  StringEquals: {"ec2:CreateAction": RunInstances}
              - Sid: ManageThisCluster
                Effect: Allow
                Action: ["ec2:CreateTags", "ec2:TerminateInstances"]
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition:
                  StringEquals: {"aws:ResourceTag/ray-cluster-name": {Ref: ClusterName}}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: forerun-head
      Roles: [{Ref: HeadRole}]

Outputs:
  Firewall:
    Description: The security group that your PostgreSQL should let in.
    Value: {Ref: Firewall}
