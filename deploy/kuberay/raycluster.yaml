# A standing cluster, from the image of deploy/Dockerfile, which holds Ray's settings.
# Start runs in the head's pod: midstride run TARGET --address auto --set run.hosts.learner.labels.role=trainer
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: midstride
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # a sweep's runs stay off the pod that keeps their results
    template:
      spec:
        securityContext:
          fsGroup: 1000
        containers:
          - name: ray-head
            image: midstride:0.2.0
            resources:
              requests: {cpu: "2", memory: 4Gi}
              limits: {cpu: "2", memory: 4Gi}
            volumeMounts:
              - {name: runs, mountPath: /home/midstride/runs}
        volumes:
          - name: runs
            persistentVolumeClaim:
              claimName: midstride-runs
  workerGroupSpecs:
    - groupName: trainers
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      labels:
        role: trainer
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-worker
              image: midstride:0.2.0
              resources:
                requests: {cpu: "4", memory: 4Gi}
                limits: {cpu: "4", memory: 4Gi}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: midstride-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
