# A cluster for annotation, training and evaluation. Set the image, and grant the service account access to your bucket.
# Requires KubeRay 1.5.1 or later, for authOptions, and NVIDIA driver 580 or later on GPU nodes.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: gevlm
spec:
  rayVersion: "2.61.0"
  authOptions: { mode: token } # KubeRay generates the token, in a Secret named after the cluster
  enableInTreeAutoscaling: true
  autoscalerOptions: { version: v2, idleTimeoutSeconds: 300 }
  headGroupSpec:
    serviceType: ClusterIP # reach the dashboard with `kubectl port-forward`
    rayStartParams: { num-cpus: "0" }
    template:
      spec:
        imagePullSecrets: &registry [{ name: gevlm-registry }] # a missing Secret is skipped
        containers:
          - name: ray
            image: &image YOUR_REGISTRY/gevlm:latest
            envFrom: &storage # AWS_ACCESS_KEY_ID and related variables, if the pods have no IAM role
              - secretRef: { name: gevlm-storage, optional: true }
            resources: { limits: { cpu: "4", memory: 48Gi } }
  workerGroupSpecs:
    - groupName: annotation
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          imagePullSecrets: *registry
          containers:
            - name: ray
              image: *image
              envFrom: *storage
              resources: { limits: { cpu: "15", memory: 28Gi } }
    - groupName: training
      replicas: 0
      minReplicas: 0
      maxReplicas: 2
      rayStartParams: { resources: '"{\"training\": 4}"' }
      template:
        spec:
          nodeSelector: { nvidia.com/gpu.product: NVIDIA-A100-SXM4-40GB }
          tolerations: [{ key: nvidia.com/gpu, operator: Exists }]
          imagePullSecrets: *registry
          containers:
            - name: ray
              image: *image
              envFrom: *storage
              resources: { limits: { cpu: "32", memory: 200Gi, nvidia.com/gpu: 4 } }
