# docker build -t REGISTRY/handrail:cpu . && docker push REGISTRY/handrail:cpu
# kubectl create secret generic handrail --from-literal=HANDRAIL_API_KEY=$(openssl rand -hex 32)
# kubectl apply -f examples/cluster/rayservice.yaml
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: handrail
spec:
  serveConfigV2: |
    http_options:
      host: 0.0.0.0
    applications:
      - name: handrail
        route_prefix: /
        import_path: handrail.cli.deploy:application
        args:
          serve: [HuggingFaceTB/SmolLM2-135M-Instruct, --replicas, "1:4", --cpus, "4"]
        deployments:
          - name: ingress
            num_replicas: 2
  rayClusterConfig:
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # no model runs on the head
      template:
        spec:
          containers:
            - name: ray-head
              image: REGISTRY/handrail:cpu
              envFrom: [{ secretRef: { name: handrail } }]
              ports:
                - { name: gcs-server, containerPort: 6379 }
                - { name: dashboard, containerPort: 8265 }
                - { name: serve, containerPort: 8000 }
              resources:
                limits: { cpu: 2, memory: 4Gi }
    workerGroupSpecs:
      - groupName: models
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: REGISTRY/handrail:cpu
                envFrom: [{ secretRef: { name: handrail } }]
                resources:
                  limits: { cpu: 4, memory: 8Gi }
