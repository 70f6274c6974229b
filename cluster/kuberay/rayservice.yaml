# An endpoint on a dedicated cluster. First: kubectl create secret generic gevlm-api --from-file=key=KEY_FILE
# Requires KubeRay 1.5.1 or later, for authOptions, and NVIDIA driver 580 or later on GPU nodes.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: gevlm-serve
spec:
  serveConfigV2: |
    http_options: { host: 0.0.0.0, port: 8000 }
    applications:
      - name: gevlm
        route_prefix: /
        import_path: serve_app.app:build
        args:
          model: s3://YOUR_BUCKET/paper/model
          store: s3://YOUR_BUCKET/store
          objects: mask3d
          gpus: 1
          max_replicas: 3
          key_file: /etc/gevlm/key
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: { mode: token }
    enableInTreeAutoscaling: true
    autoscalerOptions: { version: v2, idleTimeoutSeconds: 300 }
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: { num-cpus: "0" }
      template:
        spec:
          volumes: &volumes [{ name: key, secret: { secretName: gevlm-api } }]
          imagePullSecrets: &registry [{ name: gevlm-registry }] # a missing Secret is skipped
          containers:
            - name: ray
              image: &image YOUR_REGISTRY/gevlm:latest
              envFrom: &storage [{ secretRef: { name: gevlm-storage, optional: true } }]
              volumeMounts: &mounts [{ name: key, mountPath: /etc/gevlm, readOnly: true }]
              resources: { limits: { cpu: "4", memory: 16Gi } }
    workerGroupSpecs:
      - groupName: serving
        replicas: 1
        minReplicas: 1
        maxReplicas: 3
        rayStartParams: {}
        template:
          spec:
            nodeSelector: { nvidia.com/gpu.product: NVIDIA-L4 }
            tolerations: [{ key: nvidia.com/gpu, operator: Exists }]
            volumes: *volumes
            imagePullSecrets: *registry
            containers:
              - name: ray
                image: *image
                envFrom: *storage
                volumeMounts: *mounts
                resources: { limits: { cpu: "7", memory: 28Gi, nvidia.com/gpu: 1 } }
