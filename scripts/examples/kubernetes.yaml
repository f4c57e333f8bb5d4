# Converts a model in eight pods, with the image that the Dockerfile here builds.
# The claim must be ReadWriteMany, and writable by the user below.
#
#   kubectl apply -f kubernetes.yaml -l step=parts
#   kubectl wait --for=condition=complete --timeout=6h job/requant-parts
#   kubectl apply -f kubernetes.yaml -l step=close
#
# To quantize, run `calibrate SRC STATS` as a Job first, and give both Jobs `--stats STATS`.
apiVersion: batch/v1
kind: Job
metadata:
  name: requant-parts
  labels: {step: parts}
spec:
  completionMode: Indexed
  completions: 8 # a pod is not told this, so --part repeats it
  parallelism: 8
  backoffLimit: 16 # a new pod keeps the shards that the last one finished
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsUser: 1000, runAsGroup: 1000}
      containers:
        - name: part
          image: requant:local
          args: [convert, /models/DeepSeek-R1, /models/R1-bf16, --part, auto/8, --json]
          resources:
            limits: {cpu: "4", memory: 2Gi} # the threads and the memory cap follow these
          volumeMounts: [{name: models, mountPath: /models}]
      volumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: requant-close
  labels: {step: close}
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      securityContext: {runAsUser: 1000, runAsGroup: 1000}
      # The plain run publishes the folder if no part saw the others finish, as can happen on NFS.
      initContainers:
        - name: publish
          image: requant:local
          args: [convert, /models/DeepSeek-R1, /models/R1-bf16, --json]
          resources:
            limits: {cpu: "4", memory: 2Gi}
          volumeMounts: [{name: models, mountPath: /models}]
      containers:
        - name: verify
          image: requant:local
          args: [verify, /models/R1-bf16, --json]
          resources:
            limits: {cpu: "4", memory: 2Gi}
          volumeMounts: [{name: models, mountPath: /models}]
      volumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
