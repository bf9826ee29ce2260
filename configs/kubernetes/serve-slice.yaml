# Serves a Hugging Face model from a GKE TPU v5e slice of four hosts, with four chips each.
# GKE tells the pods of an indexed Job who they are, so no flag names the hosts. It needs:
#   - an image with this project's `tpu` extra;
#   - a volume claim named `runs` with the training run, which all four pods can mount;
#   - kubectl create secret generic decoder --from-literal=token="$(openssl rand -hex 24)"
apiVersion: batch/v1
kind: Job
metadata:
  name: decoder
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # When one host is lost, all exit with 75, and each is restarted. Only bad flags end the Job.
  backoffLimit: 1000
  podFailurePolicy:
    rules:
      - {action: FailJob, onExitCodes: {operator: In, values: [2]}}
      - {action: Ignore, onExitCodes: {operator: In, values: [75]}}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: decoder
    spec:
      subdomain: decoder-hosts
      restartPolicy: Never
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
        cloud.google.com/gke-tpu-topology: 4x4
      tolerations:
        - {key: google.com/tpu, operator: Exists, effect: NoSchedule}
      # Longer than --drain_timeout.
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      containers:
        - name: decoder
          image: YOUR_IMAGE
          command: [decoder]
          args:
            - serve
            - --ckpt_dir=/runs/lm
            - --device=tpu
            - --host=0.0.0.0
            - --rest_api_port=8501
            - --port=8500
            - --metrics_port=9401
          env:
            - name: DECODER_TOKEN
              valueFrom:
                secretKeyRef: {name: decoder, key: token}
            # Compiled programs are kept here, so that a restarted group need not compile.
            - {name: XDG_CACHE_HOME, value: /runs/.cache}
          ports:
            - {name: rest, containerPort: 8501}
            - {name: grpc, containerPort: 8500}
            - {name: metrics, containerPort: 9401}
          resources:
            requests: {google.com/tpu: 4, cpu: 8, memory: 64Gi}
            limits: {google.com/tpu: 4}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          # The other hosts exit when one is frozen. This ends the frozen one.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 3
          volumeMounts:
            - {name: runs, mountPath: /runs}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: runs}
---
# The hosts' names. They must be known before the hosts are ready.
apiVersion: v1
kind: Service
metadata:
  name: decoder-hosts
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: decoder
---
# Only host 0 answers requests.
apiVersion: v1
kind: Service
metadata:
  name: decoder
spec:
  selector:
    app.kubernetes.io/name: decoder
    batch.kubernetes.io/job-completion-index: "0"
  ports:
    - {name: rest, port: 8501, targetPort: rest}
    - {name: grpc, port: 8500, targetPort: grpc}
---
# The ports between the hosts have no authentication, so only the hosts may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: decoder
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: decoder
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: decoder
    - ports: [{port: rest}, {port: grpc}, {port: metrics}]
