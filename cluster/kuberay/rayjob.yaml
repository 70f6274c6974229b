# Trains the paper's model on the cluster of raycluster.yaml. If resubmitted under any name, it resumes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: gevlm-train
spec:
  clusterSelector: { ray.io/cluster: gevlm }
  entrypoint: >-
    python /opt/gevlm/jobs/train.py --recipe paper --workers 4
    --store s3://YOUR_BUCKET/store --out s3://YOUR_BUCKET/paper
