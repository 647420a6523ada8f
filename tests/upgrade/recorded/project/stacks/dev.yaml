# Processes on this machine, in the current Python. Workers advertise their declared shape, so tasks route as in prod.
extends: models.yaml
target: local

groups:
  cpu: {max: 4}
  highmem: {max: 2}
