# On `local`, workers advertise the declared shape whatever this machine has, so no GPU is needed.
target: local

groups:
  cpu: {cpu: 2, memory: 4Gi, max: 2}
  gpu: {cpu: 2, memory: 16Gi, gpus: 1, max: 2}
  highmem: {cpu: 2, memory: 100Gi, max: 1}

models:
  co2:
    groups: [cpu, gpu, highmem]
