# Runs three nodes, and a collector that starts once a minute.
# Before you apply this file, set both `image` fields to your own build, and run:
#   kubectl create secret generic snapsync --from-literal=SNAPSYNC_REDIS=redis://redis
#   kubectl create configmap snapsync --from-file=example/snapsync.toml --from-file=example/plans.csv
apiVersion: apps/v1
kind: Deployment
metadata:
  name: snapsync
spec:
  replicas: 3
  # An old node stops only after a new one is ready, so there is always a peer to copy data from.
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  selector:
    matchLabels: { app: snapsync }
  template:
    metadata:
      labels: { app: snapsync }
    spec:
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 65532 }
      containers:
        - name: node
          image: snapsync:0.1.0
          args:
            - node
            - --listen=0.0.0.0:8080
            - --advertise=http://$(POD_IP):8080
            - --peer=http://snapsync-peers:8080
            - --cache-dir=/var/cache/snapsync
            - --max-memory=800MiB
            - --drain=5s
          envFrom:
            - secretRef: { name: snapsync }
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
          ports:
            - { name: http, containerPort: 8080 }
          livenessProbe:
            httpGet: { path: /health, port: http }
          readinessProbe:
            httpGet: { path: /ready, port: http }
            periodSeconds: 2
          resources:
            requests: { cpu: 250m, memory: 1Gi }
            limits: { memory: 1Gi }
          securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false }
          volumeMounts:
            - { name: cache, mountPath: /var/cache/snapsync }
      volumes:
        - { name: cache, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: snapsync
spec:
  selector: { app: snapsync }
  ports:
    - { port: 80, targetPort: http }
---
# Nodes find their peers through this headless service. Its name resolves to every ready node.
apiVersion: v1
kind: Service
metadata:
  name: snapsync-peers
spec:
  clusterIP: None
  selector: { app: snapsync }
  ports:
    - { port: 8080 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: snapsync
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: snapsync }
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: snapsync-collector
spec:
  schedule: "* * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          restartPolicy: Never
          enableServiceLinks: false
          securityContext: { runAsNonRoot: true }
          containers:
            - name: collector
              image: snapsync:0.1.0
              args: [collector, -c, /config/snapsync.toml, --once]
              envFrom:
                - secretRef: { name: snapsync }
              securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false }
              volumeMounts:
                - { name: config, mountPath: /config }
          volumes:
            - name: config
              configMap: { name: snapsync }
