# The pods start once their token exists. Prometheus needs the same one:
#   (umask 077; openssl rand -hex 32 >agent-token)
#   kubectl --namespace leakbpf create secret generic leakbpf --from-file=agent-token
apiVersion: v1
kind: Namespace
metadata:
  name: leakbpf
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: leakbpf
  namespace: leakbpf
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: leakbpf
  template:
    metadata:
      labels:
        app.kubernetes.io/name: leakbpf
    spec:
      hostPID: true
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          # Build it from the Containerfile beside this file, and push it to your registry.
          image: leakbpf:0.1.0
          args: [agent, --listen, "0.0.0.0:9477", --token-file, /etc/leakbpf/agent-token]
          env:
            - name: LEAKBPF_HOST
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          ports:
            - name: metrics
              containerPort: 9477
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 30
            timeoutSeconds: 15
          resources:
            requests:
              cpu: 50m
              memory: 128Mi
            limits:
              memory: 1Gi
          volumeMounts:
            - name: recordings
              mountPath: /var/lib/leakbpf
            - name: token
              mountPath: /etc/leakbpf
              readOnly: true
            # For copies of the libraries on users' FUSE mounts.
            - name: copies
              mountPath: /var/tmp
      volumes:
        - name: token
          secret:
            secretName: leakbpf
            defaultMode: 0400
        - name: copies
          emptyDir: {}
        - name: recordings
          hostPath:
            path: /var/lib/leakbpf
            type: DirectoryOrCreate
