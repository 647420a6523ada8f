"""Logs and jobs against an API server that refuses some requests."""

import asyncio
import json

import pytest
from tornado import httpserver, netutil, web

from daskstack.errors import ConnectError
from daskstack.operations.backend import DirectJob, LogQuery
from daskstack.operations.backends import backend_for
from daskstack.plan import StackPlan
from daskstack.plan.kubernetes.objects import render
from daskstack.protocol.outputs import Outputs
from daskstack.spec import StackSpec

SPEC = StackSpec(target="kubernetes", image="image", groups={"cpu": {}}, models={"model": {}})
SCHEDULER = render(StackPlan("dev", "dev", SPEC))[-2]
ENDED = {"name": "dask", "restartCount": 0, "state": {"terminated": {"exitCode": 0}}}
POD = {"metadata": {"name": "pod"}, "status": {"phase": "Succeeded", "containerStatuses": [ENDED]}}
ANSWERS = {
    "deployments": {"items": [SCHEDULER | {"metadata": SCHEDULER["metadata"] | {"uid": "1"}}]},
    "jobs": {"metadata": {"name": "job", "uid": "2", "labels": {}}},
    "pods": {"items": [POD]},
    "pod": POD,
    "log": "2026-01-01T00:00:00Z hello\n",
}


def against(refusals, use):
    """Calls `use` with a backend. `refusals` has a status for a method, or for the last part of a path."""

    class Api(web.RequestHandler):
        def get(self):
            last = self.request.path.rstrip("/").rpartition("/")[2]
            if status := refusals.get(last) or refusals.get(self.request.method):
                self.set_status(status)
                self.write({"message": f"refused with {status}"})
            else:
                self.write(ANSWERS.get(last, {}))

        post = patch = delete = get

    async def serve():
        (socket,) = netutil.bind_sockets(0, "127.0.0.1")
        server = httpserver.HTTPServer(web.Application([(".*", Api)]))
        server.add_socket(socket)
        kubeconfig = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [
                {"name": "it", "cluster": {"server": f"http://127.0.0.1:{socket.getsockname()[1]}"}}
            ],
            "users": [{"name": "it", "user": {"token": "token"}}],
        }
        place = {"namespace": "dask", "kubeconfig": json.dumps(kubeconfig, indent=1)}
        try:
            backend = backend_for(Outputs("dev", "dev", "kubernetes", "", {}, None, "dev", kubernetes=place))
            return await asyncio.wait_for(use(backend), 30)
        finally:
            server.stop()

    return asyncio.run(serve())


def read_logs(refusals, follow=False):
    lines, query = [], LogQuery("model", None, 100, follow)
    against(refusals, lambda backend: backend.read_logs(query, lambda line: lines.append(line.text)))
    return lines


def run_job(refusals, tmp_path):
    (script := tmp_path / "script.py").touch()
    told, job = [], DirectJob("model", script, [], 1, 2**30, detach=False)
    return against(refusals, lambda backend: backend.run_directly(job, told.append)), "\n".join(told)


@pytest.mark.parametrize(("status", "lines"), [(None, ["hello"]), (404, []), (400, [])])
def test_a_pod_that_is_gone_or_has_not_started_has_no_log(status, lines):
    assert read_logs({"log": status}) == lines


def test_pods_logs_are_merged_by_time_from_the_time_given(monkeypatch):
    pods = [POD | {"metadata": {"name": name}} for name in ("a", "b")]
    monkeypatch.setitem(ANSWERS, "pods", {"items": pods})
    times = ("00:00:00.2Z", "00:00:00.700000001Z", "01:00:02+01:00")
    monkeypatch.setitem(ANSWERS, "log", "".join(f"2026-01-01T{one} {n}\n" for n, one in enumerate(times)))
    lines, query = [], LogQuery("model", None, None, False, since=1767225600.5)
    against({}, lambda backend: backend.read_logs(query, lines.append))
    assert [line.source + line.text for line in lines] == ["a1", "b1", "a2", "b2"]


@pytest.mark.parametrize("follow", [False, True])
def test_a_forbidden_log_is_an_error(follow):
    with pytest.raises(ConnectError, match="could not read the log of pod in dask: refused with 403"):
        read_logs({"log": 403}, follow)


def test_a_job_whose_log_is_forbidden_says_so(tmp_path):
    with pytest.raises(ConnectError, match="could not read the log"):
        run_job({"log": 403}, tmp_path)


@pytest.mark.parametrize(("status", "is_told"), [(None, False), (404, False), (403, True), (503, True)])
def test_a_job_that_could_not_be_deleted_is_named(tmp_path, capsys, status, is_told):
    exit_status, told = run_job({"DELETE": status}, tmp_path)
    assert exit_status == 0 and capsys.readouterr().out == "hello\n"
    assert ("kubectl delete job dev-model-job-" in told) == is_told
