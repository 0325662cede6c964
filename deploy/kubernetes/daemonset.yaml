# npid on each node that has the label npid=enabled. Read docs/guides/containers.md first:
# deleting a pod takes its hosts' disks away, so pods are upgraded in place.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: npid
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: npid}
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels: {app.kubernetes.io/name: npid}
    spec:
      nodeSelector: {npid: enabled}
      priorityClassName: system-node-critical
      tolerations:
        - operator: Exists
      hostNetwork: true
      # The release container signals the daemon's supervisor.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      securityContext:
        runAsUser: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: install
          image: npid:VERSION
          command: [/usr/bin/npid, install, /opt/npid]
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: program, mountPath: /opt/npid}
      containers:
        # Never change this container's image in a running pod. It has no liveness probe,
        # since the supervisor restarts a hung daemon and keeps the hosts attached.
        - name: daemon
          image: npid:VERSION
          command: [/opt/npid/npid, serve, --supervise, --state-dir=/var/lib/npid, --run-dir=/run/npid]
          securityContext: *confined
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 9464, path: /readyz}
          resources:
            requests: {cpu: "1", memory: 256Mi}
          volumeMounts:
            - {name: program, mountPath: /opt/npid}
            - {name: state, mountPath: /var/lib/npid}
            - {name: run, mountPath: /run/npid}
        # Change this container's image to upgrade, or to roll back.
        - name: release
          image: npid:VERSION
          command: [/usr/bin/npid, install, /opt/npid, --upgrade]
          securityContext: *confined
          volumeMounts:
            - {name: program, mountPath: /opt/npid}
            - {name: run, mountPath: /run/npid}
      volumes:
        - name: program
          emptyDir: {}
        - name: state
          hostPath: {path: /var/lib/npid, type: Directory}
        - name: run
          hostPath: {path: /run/npid, type: Directory}
