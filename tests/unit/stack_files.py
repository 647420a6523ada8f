"""Stack files for the tests of loading, and ways to read them."""

import re
from pathlib import Path
from textwrap import dedent

import pytest
from hypothesis import strategies as st

from daskstack.errors import SpecError
from daskstack.spec import load_spec

REALISTIC = """\
# Forecasting, in production
target: kubernetes
kubernetes: {namespace: dask}
scheduler: {cpu: 250m, memory: 1Gi, idle_timeout: never}
image_pull_secrets: [registry]
dask_config:
  distributed:
    worker:
      memory: {target: 0.7, spill: false}
  array.chunk-size: 64MiB
pools:
  cpu: {}
  gpu:
    node_selector: {accelerator: l4}
    tolerations:
      - {key: dedicated, value: gpu, effect: NoSchedule}
groups:
  cpu: {pool: cpu, cpu: 1.5, memory: 6Gi, min: 0, max: 50, idle_timeout: 90s}
  highmem:
    pool: cpu
    cpu: 8
    memory: 70e9
    resources: {LICENCE: 2}
  gpu: {pool: gpu, cpu: 4, memory: 24 GiB, gpus: 1, max: 4, fallback: cpu}
models:
  prophet:
    image: registry.example.com/prophet:0.1.10
    groups: [cpu, highmem]
    worker_args: [--lifetime, 1h]
  gluonts:
    image: registry.example.com/gluonts:2.0
    groups: {cpu: {}, gpu: {max: 2}}
    env:
      REGION: Zürich
      COUNTRY: NO
      RELEASE: 1.10
      TOKEN: {secret: hub, key: token}
    volumes:
      models: {claim: models, mount_path: /models, read_only: true}
    local: {python: 3.10, packages: [gluonts]}
"""


def load(text, **others):
    """Load stack.yaml from the current folder. Other files are given by their names without `.yaml`."""
    for name, content in {"stack": text, **others}.items():
        raw = content if isinstance(content, bytes) else dedent(content).removeprefix("\n").encode()
        Path(f"{name}.yaml").write_bytes(raw)
    return load_spec("stack.yaml")


def faults(text, **others):
    with pytest.raises(SpecError) as caught:
        load(text, **others)
    return str(caught.value).splitlines()


def assert_faults(found, *expected):
    """Each expectation is a message's start, then words that it holds."""
    assert len(found) == len(expected), "\n".join(found)
    for message, (start, *words) in zip(found, expected, strict=True):
        assert message.startswith(start) and all(word in message for word in words), message


_SLIPS = [
    *("", "~", "[]", "{}", "[[a]]", "[{a: b}]", "{a: [b]}", "{a: }", "<<", "&a", "*a", "!!int x", "'", "- "),
    *(
        "0",
        "-1",
        "1e99",
        ".inf",
        ".e1",
        "9" * 5000,
        "true",
        "never",
        "a b",
        "é",
        '"\\0"',
        '"\\n"',
        "\n",
        "\n  ",
    ),
    *("env", "groups", "volumes", "extends", "dask_config", "kubeconfig", "name", "max", "[key]", "'[key]'"),
]


@st.composite
def mutations(draw, text):
    """The text with a few of its words, values or lines replaced, as bytes."""
    for _ in range(draw(st.integers(1, 3))):
        pattern = draw(
            st.sampled_from([r"[-\w./]+", r"(?<=: )[^,{}\n]+", r"(?<=: ).+", r"(?<=:)\n", r".*\n"])
        )
        start, end = draw(st.sampled_from([match.span() for match in re.finditer(pattern, text)]))
        text = text[:start] + draw(st.sampled_from(_SLIPS)) + text[end:]
    return text.encode()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
