# The two instance profiles that ray_cluster.yaml references:
#   aws cloudformation deploy --stack-name gevlm --template-file cluster/aws-roles.yaml \
#       --capabilities CAPABILITY_NAMED_IAM --parameter-overrides Bucket=BUCKET
AWSTemplateFormatVersion: "2010-09-09"
Parameters:
  Bucket: { Type: String, Description: The bucket that contains the store and the runs }

Resources:
  NodePolicy: # every node uses the bucket and pulls the image
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [{ Ref: HeadRole }, { Ref: WorkerRole }]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation]
            Resource: { Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}" }
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: { Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}/*" }
          - Effect: Allow
            Action: ecr:GetAuthorizationToken
            Resource: "*"
          - Effect: Allow
            Action: [ecr:BatchCheckLayerAvailability, ecr:BatchGetImage, ecr:GetDownloadUrlForLayer]
            Resource: { Fn::Sub: "arn:${AWS::Partition}:ecr:*:${AWS::AccountId}:repository/gevlm" }

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{ Effect: Allow, Principal: { Service: ec2.amazonaws.com }, Action: sts:AssumeRole }]
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: { InstanceProfileName: gevlm-worker, Roles: [{ Ref: WorkerRole }] }

  AutoscalerPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [{ Ref: HeadRole }]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [ec2:RunInstances, ec2:CreateTags, ec2:DescribeInstances, ec2:DescribeInstanceTypes]
            Resource: "*"
          - Effect: Allow
            Action: ec2:TerminateInstances
            Resource: "*"
            Condition: { "Null": { aws:ResourceTag/ray-cluster-name: "false" } }
          - Effect: Allow # to launch an instance with the workers' profile
            Action: iam:PassRole
            Resource: { Fn::GetAtt: [WorkerRole, Arn] }
          - Effect: Allow # to resolve ImageId
            Action: ssm:GetParameters
            Resource: { Fn::Sub: "arn:${AWS::Partition}:ssm:*::parameter/aws/service/deeplearning/*" }
          - Effect: Allow # an account's first spot instance creates this role
            Action: iam:CreateServiceLinkedRole
            Resource: "*"
            Condition: { StringEquals: { iam:AWSServiceName: spot.amazonaws.com } }
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{ Effect: Allow, Principal: { Service: ec2.amazonaws.com }, Action: sts:AssumeRole }]
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: { InstanceProfileName: gevlm-head, Roles: [{ Ref: HeadRole }] }
