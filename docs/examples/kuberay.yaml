# A Ray cluster for sweeps on Kubernetes. This has never been run.
# Build an image with this package and your libraries, install the KubeRay operator, and put the AWS_* variables in a secret
# named sweeps-s3. Then:
#
#   export RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   kubectl create secret generic sweeps-token --from-literal=auth_token="$RAY_AUTH_TOKEN"
#   kubectl apply -f kuberay.yaml    # then wait until all five pods are ready
#   kubectl port-forward service/sweeps-head-svc 8265 &
#   sweeps submit sweep.yaml address=http://127.0.0.1:8265 \
#       results='s3://my-bucket/sweeps?region=eu-west-1' tracking.uri=http://mlflow.mlflow.svc:5000
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: sweeps}
spec:
  rayVersion: "2.61.0"    # as in the image
  headGroupSpec:
    rayStartParams: {dashboard-host: 0.0.0.0, num-cpus: "0"}    # the head runs the driver, and no slot
    template:
      spec:
        containers:
          - name: head
            image: registry.example.com/sweeps:latest
            envFrom: [{secretRef: {name: sweeps-s3}}]
            env: &token    # not envFrom: a worker's init container needs the token too, and inherits only env
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: sweeps-token, key: auth_token}}}
            resources: {limits: {cpu: 4, memory: 16Gi}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 4
      minReplicas: 4
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: worker
              image: registry.example.com/sweeps:latest
              envFrom: [{secretRef: {name: sweeps-s3}}]
              env: *token
              resources: {limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}}
