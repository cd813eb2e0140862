# `graft train` and `graft pretrain` on any model and any number of nodes (docs/jobs.md). The torch policy gives each
# pod its place. The nodes share one volume, so its storage class must offer ReadWriteMany.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: graft-distributed
  labels: {trainer.kubeflow.org/framework: graft}
spec:
  mlPolicy: {numNodes: 1, torch: {}}
  template:
    spec:
      network: {publishNotReadyAddresses: true}
      volumeClaimPolicies:
        - templates:
            - metadata: {name: initializer}
              spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 100Gi}}}
      failurePolicy:
        # A failed pod fails its Job, and JobSet then starts all pods anew, which resume from the last checkpoint. It
        # first waits for the old ones to end, since they may be saving one.
        maxRestarts: 6
        restartStrategy: BlockingRecreate
        rules: [{name: BadInput, action: FailJobSet, onJobFailureReasons: [PodFailurePolicy]}]
      replicatedJobs:
        - name: dataset-initializer
          template:
            metadata: {labels: {trainer.kubeflow.org/trainjob-ancestor-step: dataset-initializer}}
            spec:
              backoffLimit: 0
              # Status 2 is bad input, which a restart would not mend. The failed pod stays, and so does its log.
              podFailurePolicy: &bad-input {rules: [{action: FailJob, onExitCodes: {operator: In, values: [2]}}]}
              template:
                spec:
                  restartPolicy: Never
                  securityContext: &owner {fsGroup: 1000}
                  # Many ReadWriteMany drivers ignore fsGroup, and make a volume that only root can write. Where root
                  # may not change the owner, the storage decides who writes.
                  initContainers: &take-volume
                    - name: take-volume
                      image: &image graft
                      command: [sh, -c, 'chown 1000:1000 /workspace || true']
                      securityContext:
                        {runAsUser: 0, allowPrivilegeEscalation: false, capabilities: {drop: [ALL], add: [CHOWN]}}
                      volumeMounts: &mounts [{name: initializer, mountPath: /workspace}]
                  containers:
                    - name: dataset-initializer
                      image: *image
                      # A job that names no address has nothing to fetch.
                      command: &if-named [sh, -c, '[ -z "$STORAGE_URI" ] || exec "$@"', sh]
                      args: [graft, fetch, --kind, dataset, --output, /workspace/dataset]
                      volumeMounts: *mounts
        - name: model-initializer
          template:
            metadata: {labels: {trainer.kubeflow.org/trainjob-ancestor-step: model-initializer}}
            spec:
              backoffLimit: 0
              podFailurePolicy: *bad-input
              template:
                spec:
                  restartPolicy: Never
                  securityContext: *owner
                  initContainers: *take-volume
                  containers:
                    - name: model-initializer
                      image: *image
                      command: *if-named
                      args: [graft, fetch, --kind, model, --output, /workspace/model]
                      volumeMounts: *mounts
        - name: node
          dependsOn:
            - {name: dataset-initializer, status: Complete}
            - {name: model-initializer, status: Complete}
          template:
            metadata: {labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}}
            spec:
              backoffLimit: 0
              podFailurePolicy: *bad-input
              template:
                spec:
                  restartPolicy: Never
                  securityContext: *owner
                  containers:
                    - name: node
                      image: *image
                      command: [graft, train, --model, /workspace/model, --data, /workspace/dataset,
                                --output, /workspace/output, --resume]
                      volumeMounts: [{name: initializer, mountPath: /workspace}, {name: shm, mountPath: /dev/shm}]
                  # NCCL's ranks share memory here, and a container's own /dev/shm has only 64 MiB.
                  volumes: [{name: shm, emptyDir: {medium: Memory}}]
