# Four nodes of 8 GPUs. Set the image, and create a ReadWriteMany claim named `results`.
apiVersion: v1
kind: Service
metadata: {name: bitproof}
spec:
  clusterIP: None
  publishNotReadyAddresses: true # so that each pod has its name from the start
  selector: {job-name: bitproof}
---
apiVersion: batch/v1
kind: Job
metadata: {name: bitproof}
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # With `backoffLimit`, the first pod to exit with a failing verdict would have pod 0 killed
  # before it has written the reports. This field is stable from Kubernetes 1.33.
  backoffLimitPerIndex: 0
  template:
    spec:
      subdomain: bitproof
      restartPolicy: Never
      securityContext: {runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      volumes:
        - {name: results, persistentVolumeClaim: {claimName: results}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
      containers:
        - name: appliance
          image: registry.example.com/team/bitproof:cuda
          resources: {limits: {nvidia.com/gpu: 8}}
          volumeMounts:
            - {name: results, mountPath: /results}
            - {name: shm, mountPath: /dev/shm}
          command:
            - bitproof
            - check
            - all-gather
            - --nnodes=4
            - --nproc-per-node=gpu
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=bitproof-0.bitproof
