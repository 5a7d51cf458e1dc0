# kvpagerd beside an engine. It has not been run in a cluster.
# Put your own images in, and make the scraper's password first:
#   kubectl create secret generic kvpagerd --from-literal=metrics-password="$(openssl rand -hex 16)"
apiVersion: v1
kind: Pod
metadata:
  name: engine
spec:
  terminationGracePeriodSeconds: 120
  securityContext:
    # One user for both containers, so the socket stays private.
    runAsUser: 1000
    runAsGroup: 1000
    fsGroup: 1000
    runAsNonRoot: true
    # Most runtimes' profiles refuse io_uring. The daemon then uses threads, and says so.
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    # A sidecar (Kubernetes 1.29 on): it starts before the engine and stops after it.
    - name: kvpagerd
      restartPolicy: Always
      image: registry.example/kvpager:0.1.0
      command:
        - kvpagerd
        - --socket=/run/kvpager/kvpagerd.sock
        - --ram=8G
        - --disk=/var/cache/kvpager
        - --disk-size=200G
        - --metrics=0.0.0.0:9477
        - --metrics-password-file=/etc/kvpager/metrics-password
      ports:
        - {name: metrics, containerPort: 9477}
      startupProbe:
        httpGet: {path: /health, port: metrics}
        periodSeconds: 2
        failureThreshold: 300
      livenessProbe:
        httpGet: {path: /health, port: metrics}
        timeoutSeconds: 5
      resources:
        # --ram, and room for threads and sockets.
        requests: {cpu: "1", memory: 9Gi}
        limits: {memory: 9Gi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: socket, mountPath: /run/kvpager}
        - {name: cache, mountPath: /var/cache/kvpager}
        - {name: secrets, mountPath: /etc/kvpager, readOnly: true}
  containers:
    # It attaches with daemon="/run/kvpager/kvpagerd.sock".
    - name: engine
      image: registry.example/engine:latest
      volumeMounts:
        - {name: socket, mountPath: /run/kvpager}
  volumes:
    - name: socket
      emptyDir: {medium: Memory}
    # Outlives the containers. A local persistent volume would outlive the pod too.
    - name: cache
      emptyDir: {sizeLimit: 201Gi}
    - name: secrets
      secret: {secretName: kvpagerd}
