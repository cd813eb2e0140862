# Kubeflow's torchtune runtimes, run by Graft's image (docs/jobs.md). They keep their names: scripts ask for those, and
# the controller reads the model from them. It also replaces the command, but for its paths, when a job has a trainer.
apiVersion: v1
kind: List
items:
  - apiVersion: trainer.kubeflow.org/v1alpha1
    kind: ClusterTrainingRuntime
    metadata:
      name: torchtune-llama3.2-1b
      # Kubeflow's Helm chart deletes runtimes that it has labelled as its own, once they are turned off in it.
      labels: &labels {trainer.kubeflow.org/framework: torchtune, trainer.kubeflow.org/managed-by: graft}
    spec:
      mlPolicy: &policy {numNodes: 1, torch: {}}
      template:
        spec:
          # Full tuning holds the model (2 bytes a parameter), two checkpoints while one replaces the other (12 each),
          # and each epoch's result (up to 4). Each size has room for four epochs.
          volumeClaimPolicies:
            - templates:
                - metadata: {name: initializer}
                  spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 60Gi}}}
          failurePolicy: &restarts
            # A failed pod fails its Job, and JobSet then starts all pods anew, which resume from the last checkpoint. It
            # first waits for the old ones to end, since they may be saving one.
            maxRestarts: 6
            restartStrategy: BlockingRecreate
            rules: [{name: BadInput, action: FailJobSet, onJobFailureReasons: [PodFailurePolicy]}]
          replicatedJobs:
            - &dataset
              name: dataset-initializer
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
                      containers:
                        - name: dataset-initializer
                          image: &image graft
                          command: [graft, fetch, --kind, dataset, --output, /workspace/dataset]
                          env: [{name: STORAGE_URI, value: "hf://tatsu-lab/alpaca"}]
                          volumeMounts: &mounts [{name: initializer, mountPath: /workspace}]
            - name: model-initializer
              template:
                metadata: &model-step {labels: {trainer.kubeflow.org/trainjob-ancestor-step: model-initializer}}
                spec:
                  backoffLimit: 0
                  podFailurePolicy: *bad-input
                  template:
                    spec:
                      restartPolicy: Never
                      securityContext: *owner
                      containers:
                        - name: model-initializer
                          image: *image
                          command: &fetch-model [graft, fetch, --kind, model, --output, /workspace/model]
                          env: [{name: STORAGE_URI, value: "hf://meta-llama/Llama-3.2-1B-Instruct"}]
                          volumeMounts: *mounts
            - name: node
              dependsOn: &initializers
                - {name: dataset-initializer, status: Complete}
                - {name: model-initializer, status: Complete}
              template:
                metadata: &trainer-step {labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}}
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
                          command: [tune, run, full_finetune_single_device, --config, llama3_2/1B_full_single_device,
                                    dataset=torchtune.datasets.instruct_dataset, dataset.source=parquet,
                                    dataset.data_dir=/workspace/dataset/data, output_dir=/workspace/output,
                                    tokenizer.path=/workspace/model/original/tokenizer.model,
                                    checkpointer.checkpoint_dir=/workspace/model]
                          volumeMounts: &node-mounts
                            - {name: initializer, mountPath: /workspace}
                            - {name: shm, mountPath: /dev/shm}
                      # NCCL's ranks share memory here, and a container's own /dev/shm has only 64 MiB.
                      volumes: &shm [{name: shm, emptyDir: {medium: Memory}}]

  - apiVersion: trainer.kubeflow.org/v1alpha1
    kind: ClusterTrainingRuntime
    metadata: {name: torchtune-llama3.2-3b, labels: *labels}
    spec:
      mlPolicy: *policy
      template:
        spec:
          volumeClaimPolicies:
            - templates:
                - metadata: {name: initializer}
                  spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 140Gi}}}
          failurePolicy: *restarts
          replicatedJobs:
            - *dataset
            - name: model-initializer
              template:
                metadata: *model-step
                spec:
                  backoffLimit: 0
                  podFailurePolicy: *bad-input
                  template:
                    spec:
                      restartPolicy: Never
                      securityContext: *owner
                      containers:
                        - name: model-initializer
                          image: *image
                          command: *fetch-model
                          env: [{name: STORAGE_URI, value: "hf://meta-llama/Llama-3.2-3B-Instruct"}]
                          volumeMounts: *mounts
            - name: node
              dependsOn: *initializers
              template:
                metadata: *trainer-step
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
                          command: [tune, run, full_finetune_single_device, --config, llama3_2/3B_full_single_device,
                                    dataset=torchtune.datasets.instruct_dataset, dataset.source=parquet,
                                    dataset.data_dir=/workspace/dataset/data, output_dir=/workspace/output,
                                    tokenizer.path=/workspace/model/original/tokenizer.model,
                                    checkpointer.checkpoint_dir=/workspace/model]
                          volumeMounts: *node-mounts
                      volumes: *shm

  - apiVersion: trainer.kubeflow.org/v1alpha1
    kind: ClusterTrainingRuntime
    metadata: {name: torchtune-qwen2.5-1.5b, labels: *labels}
    spec:
      mlPolicy: *policy
      template:
        spec:
          volumeClaimPolicies:
            - templates:
                - metadata: {name: initializer}
                  spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 70Gi}}}
          failurePolicy: *restarts
          replicatedJobs:
            - *dataset
            - name: model-initializer
              template:
                metadata: *model-step
                spec:
                  backoffLimit: 0
                  podFailurePolicy: *bad-input
                  template:
                    spec:
                      restartPolicy: Never
                      securityContext: *owner
                      containers:
                        - name: model-initializer
                          image: *image
                          command: *fetch-model
                          env: [{name: STORAGE_URI, value: "hf://Qwen/Qwen2.5-1.5B-Instruct"}]
                          volumeMounts: *mounts
            - name: node
              dependsOn: *initializers
              template:
                metadata: *trainer-step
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
                          command: [tune, run, full_finetune_single_device, --config, qwen2_5/1.5B_full_single_device,
                                    dataset=torchtune.datasets.instruct_dataset, dataset.source=parquet,
                                    dataset.data_dir=/workspace/dataset/data, output_dir=/workspace/output,
                                    tokenizer.path=/workspace/model/vocab.json,
                                    tokenizer.merges_file=/workspace/model/merges.txt,
                                    checkpointer.checkpoint_dir=/workspace/model]
                          volumeMounts: *node-mounts
                      volumes: *shm
