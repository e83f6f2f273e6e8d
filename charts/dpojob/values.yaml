operator:
  # Required. No image is published: build image/operator.Dockerfile and push it to your registry.
  image: ""
  imagePullPolicy: IfNotPresent
  # For a private registry, such as [{name: my-registry}].
  imagePullSecrets: []
  resources:
    requests: {cpu: 50m, memory: 192Mi}

trainer:
  # Required. The image for a DPOJob that sets no workers.image, built from image/trainer.Dockerfile.
  image: ""
