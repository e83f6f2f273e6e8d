apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: {{ quote .Values.rbac.aggregate }}
rules:
  - apiGroups: [dpojob.dev]
    resources: [dpojobs, dpojobs/status]
    verbs: [get, list, watch]
---
# Whoever holds this can run any pod in the namespace, as the holder of edit already can.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: {{ quote .Values.rbac.aggregate }}
rules:
  - apiGroups: [dpojob.dev]
    resources: [dpojobs]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
