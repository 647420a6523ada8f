"""The labels, variables, files and ports that a deployment sets, and that the code in it reads."""

STACK_LABEL = "daskstack/stack"
MODEL_LABEL = "daskstack/model"
GROUP_LABEL = "daskstack/group"
ROLE_LABEL = "daskstack/role"
UNIT_LABEL = "daskstack/unit"
DECLARATION_ANNOTATION = "daskstack/declaration"

CODE_VARIABLE = "DASKSTACK_CODE"
CONTROLLER_VARIABLE = "DASKSTACK_CONTROLLER"
DRAIN_VARIABLE = "DASKSTACK_DRAIN_SECONDS"
ENV_VARIABLE = "DASKSTACK_ENV"
GPU_FAULT_VARIABLE = "DASKSTACK_GPU_FAULT"
GROUP_VARIABLE = "DASKSTACK_GROUP"
INSTANCE_VARIABLE = "DASKSTACK_INSTANCE"
MODEL_VARIABLE = "DASKSTACK_MODEL"
OUTPUTS_VARIABLE = "DASKSTACK_OUTPUTS"
TLS_VARIABLE = "DASKSTACK_TLS"

CODE_ARCHIVE = "daskstack.zip"
PRELOAD_SCRIPT = "daskstack_preload.py"
CA_FILE, CERT_FILE, KEY_FILE = "ca.crt", "tls.crt", "tls.key"

# The roles that certificates name.
CLIENT, CONTROLLER, MODEL = "client", "controller", "model"

CONTAINER = "dask"
CONTROLLER_PORT = 8790
METRICS_PORT = 8791
SCHEDULER_PORT = 8786
HTTP_PORT = 8787
READY_PATH = "/daskstack/ready"
