# Servers, workers and a sidecar, against a Kafka cluster that you already run. Before `kubectl apply -f`:
#   1. push the image to your registry, and put its name in the four `image` lines;
#   2. edit the settings below;
#   3. kubectl create secret generic banditstream-kafka --from-file=username --from-file=password
#   4. kubectl create secret generic banditstream-serve --from-literal=key=$(openssl rand -hex 16)
apiVersion: v1
kind: ConfigMap
metadata:
  name: banditstream
data:
  settings.toml: |
    [kafka]
    bootstrap_servers = "kafka.example.com:9093"
    topic_prefix = "shop."
    group_id = "shop"

    [kafka.client]
    "security.protocol" = "SASL_SSL"
    "sasl.mechanism" = "PLAIN"

    [model]
    context_dim = 6
    arm_dim = 6

    [join]
    window_s = 600
    max_memory_mb = 1024

    [serve]
    processes = 2
    drain_s = 5  # goes on answering while the Service learns that the pod is leaving
---
apiVersion: batch/v1
kind: Job
metadata:
  name: banditstream-topics
spec:
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: OnFailure
      # Service links would add BANDITSTREAM_* variables, and unknown ones are errors.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      volumes:
        - { name: settings, configMap: { name: banditstream } }
        - { name: tmp, emptyDir: { sizeLimit: 256Mi } }
      containers:
        - name: topics
          image: banditstream:0.1.0
          args: [topics, create, --config, /etc/banditstream/settings.toml]
          env:
            - name: BANDITSTREAM_KAFKA_CLIENT_SASL_USERNAME
              valueFrom: { secretKeyRef: { name: banditstream-kafka, key: username } }
            - name: BANDITSTREAM_KAFKA_CLIENT_SASL_PASSWORD
              valueFrom: { secretKeyRef: { name: banditstream-kafka, key: password } }
          volumeMounts:
            - { name: settings, mountPath: /etc/banditstream, readOnly: true }
            - { name: tmp, mountPath: /tmp }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 256Mi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: banditstream-worker
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app: banditstream-worker }
  template:
    metadata:
      labels: { app: banditstream-worker }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9464" }
    spec:
      terminationGracePeriodSeconds: 60
      # Service links would add BANDITSTREAM_* variables, and unknown ones are errors.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      volumes:
        - { name: settings, configMap: { name: banditstream } }
        - { name: tmp, emptyDir: { sizeLimit: 256Mi } }
      containers:
        - name: worker
          image: banditstream:0.1.0
          args: [worker, --config, /etc/banditstream/settings.toml]
          env:
            - name: BANDITSTREAM_KAFKA_CLIENT_SASL_USERNAME
              valueFrom: { secretKeyRef: { name: banditstream-kafka, key: username } }
            - name: BANDITSTREAM_KAFKA_CLIENT_SASL_PASSWORD
              valueFrom: { secretKeyRef: { name: banditstream-kafka, key: password } }
          volumeMounts:
            - { name: settings, mountPath: /etc/banditstream, readOnly: true }
            - { name: tmp, mountPath: /tmp }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          ports:
            - { name: http, containerPort: 9464 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            # Keep the limit about 1Gi above join.max_memory_mb. A CPU limit would only add latency.
            requests: { cpu: "1", memory: 1Gi }
            limits: { memory: 2Gi }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: banditstream-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: banditstream-worker }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: banditstream-serve
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app: banditstream-serve }
  template:
    metadata:
      labels: { app: banditstream-serve }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      terminationGracePeriodSeconds: 60
      # Service links would add BANDITSTREAM_* variables, and unknown ones are errors.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      volumes:
        - { name: settings, configMap: { name: banditstream } }
        - { name: tmp, emptyDir: { sizeLimit: 256Mi } }
      containers:
        - name: serve
          image: banditstream:0.1.0
          args: [serve, --config, /etc/banditstream/settings.toml]
          env:
            - name: BANDITSTREAM_KAFKA_CLIENT_SASL_USERNAME
              valueFrom: { secretKeyRef: { name: banditstream-kafka, key: username } }
            - name: BANDITSTREAM_KAFKA_CLIENT_SASL_PASSWORD
              valueFrom: { secretKeyRef: { name: banditstream-kafka, key: password } }
            - name: BANDITSTREAM_SERVE_KEY
              valueFrom: { secretKeyRef: { name: banditstream-serve, key: key } }
          volumeMounts:
            - { name: settings, mountPath: /etc/banditstream, readOnly: true }
            - { name: tmp, mountPath: /tmp }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            # One core for each of serve.processes. A CPU limit would only add latency.
            requests: { cpu: "2", memory: 1Gi }
            limits: { memory: 2Gi }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: banditstream-serve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: banditstream-serve }
---
# Your pages call http://banditstream-serve:8000, with the key.
apiVersion: v1
kind: Service
metadata:
  name: banditstream-serve
spec:
  selector: { app: banditstream-serve }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: banditstream-sidecar
spec:
  replicas: 1
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app: banditstream-sidecar }
  template:
    metadata:
      labels: { app: banditstream-sidecar }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8080" }
    spec:
      # Service links would add BANDITSTREAM_* variables, and unknown ones are errors.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      volumes:
        - { name: settings, configMap: { name: banditstream } }
        - { name: tmp, emptyDir: { sizeLimit: 256Mi } }
      containers:
        - name: sidecar
          image: banditstream:0.1.0
          args: [sidecar, --config, /etc/banditstream/settings.toml]
          env:
            - name: BANDITSTREAM_KAFKA_CLIENT_SASL_USERNAME
              valueFrom: { secretKeyRef: { name: banditstream-kafka, key: username } }
            - name: BANDITSTREAM_KAFKA_CLIENT_SASL_PASSWORD
              valueFrom: { secretKeyRef: { name: banditstream-kafka, key: password } }
          volumeMounts:
            - { name: settings, mountPath: /etc/banditstream, readOnly: true }
            - { name: tmp, mountPath: /tmp }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          ports:
            - { name: http, containerPort: 8080 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: { cpu: 250m, memory: 384Mi }
            limits: { memory: 1Gi }
---
# The dashboard has no login: kubectl port-forward service/banditstream-sidecar 8080
apiVersion: v1
kind: Service
metadata:
  name: banditstream-sidecar
spec:
  selector: { app: banditstream-sidecar }
  ports:
    - { name: http, port: 8080, targetPort: http }
