# One daemon on each GPU node. It runs as the engines' user, since a step history is private.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: guard-telemetry
spec:
  selector:
    matchLabels: { app: guard-telemetry }
  template:
    metadata:
      labels: { app: guard-telemetry }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9840" }
    spec:
      automountServiceAccountToken: false
      nodeSelector: { nvidia.com/gpu.present: "true" }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: daemon
          image: vllm-guarded
          # The store is this node's alone, and each pod has a host name of its own.
          command: [guard-telemetry, serve, --host, 0.0.0.0, --all-hosts]
          env:
            # NVML for every card, without taking one. The node's default runtime must be NVIDIA's.
            - { name: NVIDIA_VISIBLE_DEVICES, value: all }
            - { name: NVIDIA_DRIVER_CAPABILITIES, value: utility }
            - name: GUARD_TELEMETRY_WEBHOOK
              valueFrom:
                secretKeyRef: { name: guard-telemetry, key: webhook, optional: true }
          envFrom:
            - configMapRef: { name: guard-telemetry }
          ports:
            - { name: metrics, containerPort: 9840 }
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 20m, memory: 128Mi }
            limits: { memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            readOnlyRootFilesystem: true
          volumeMounts:
            - { name: run, mountPath: /run/guard-telemetry }
            - { name: log, mountPath: /var/log/guard-telemetry }
      volumes:
        - name: run
          hostPath: { path: /run/guard-telemetry, type: DirectoryOrCreate }
        - name: log
          hostPath: { path: /var/log/guard-telemetry, type: DirectoryOrCreate }
