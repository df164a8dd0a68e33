# DeepSeek-V3 on two nodes of 8 GPUs. docs/kubernetes.md says what to create first, and what to change.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: moesaic
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    # Only the failed pod restarts, and the job waits for it.
    restartPolicy: None
    # With no leaderTemplate, the leader uses this one too.
    workerTemplate:
      spec:
        terminationGracePeriodSeconds: 330  # more than --drain-timeout
        containers:
          - name: moesaic
            image: registry.example.com/moesaic:0.1.0
            args:
              - serve
              - /models/DeepSeek-V3
              - --served-model-name=deepseek-ai/DeepSeek-V3
              - --device=cuda
              - --tp-size=16
              - --attn-dp-size=16
              - --ep-size=16
              - --nnodes=$(LWS_GROUP_SIZE)
              - --node-rank=$(LWS_WORKER_INDEX)
              - --dist-init-addr=$(LWS_LEADER_ADDRESS):29500
              - --dist-timeout=1800  # the other pod may still be waiting for a node, or pulling the image
              - --host=0.0.0.0
              - --port=30000
              - --health-port=30001
              - --drain-timeout=300
            env:
              - name: MOESAIC_JOB_SECRET
                valueFrom: {secretKeyRef: {name: moesaic, key: job-secret}}
              - name: MOESAIC_API_KEY
                valueFrom: {secretKeyRef: {name: moesaic, key: api-key}}
            ports:
              - {name: api, containerPort: 30000}
              - {name: health, containerPort: 30001}
            # /health answers while the weights load, so the start-up probe need not outlast them.
            startupProbe:
              httpGet: {path: /health, port: health}
              periodSeconds: 5
              failureThreshold: 60
            livenessProbe:
              httpGet: {path: /health, port: health}
              timeoutSeconds: 5
            readinessProbe:
              httpGet: {path: /ready, port: health}
              periodSeconds: 2
              timeoutSeconds: 2
            resources:
              limits:
                nvidia.com/gpu: 8
                # rdma/ib: 1  # under the name that your cluster's RDMA device plugin gives it
            securityContext:
              capabilities:
                add: [IPC_LOCK]  # RDMA pins memory
            volumeMounts:
              - {name: models, mountPath: /models, readOnly: true}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes:
          - name: models
            persistentVolumeClaim: {claimName: models, readOnly: true}
          - name: shared-memory  # NCCL needs more than a container's default of 64 MB
            emptyDir: {medium: Memory, sizeLimit: 16Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: moesaic-api
spec:
  selector:
    leaderworkerset.sigs.k8s.io/name: moesaic
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports:
    - {name: api, port: 30000, targetPort: api}
