target: local

groups:
  cpu: {cpu: 1, memory: 2Gi, max: 2}

# On a cluster, each model names an `image` that holds its packages and its module.
# pyarrow carries the tables from one model to another.
models:
  # These three use the Python that runs `daskstack up`, which needs statsmodels.
  climate: {}
  normals: {}
  autoregression: {}
  prophet:
    local:
      python: "3.12"
      packages: [prophet==1.5.0, cmdstanpy==2.0.0, pandas==3.1.2, numpy==2.5.5, pyarrow==27.0.0]
  gluonts:
    local:
      python: "3.10"
      packages: [gluonts==0.17.0, pydantic==2.14.4, pandas==2.3.3, numpy==2.2.6, pyarrow==25.0.1]

schedules:
  nightly: {model: climate, cron: "0 4 * * *", timezone: Europe/Paris, script: job.py, retries: 2, timeout: 1h}
