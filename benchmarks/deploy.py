"""Deploying a fleet, beside a bare Pulumi program that makes the same objects."""

from benchmarks.harness import compare, timed
from benchmarks.projects import fleet_project
from daskstack.deploy.bulk.runs import AT_ONCE


def main() -> None:
    with fleet_project(60, bare=True) as bare:
        bare_up = timed(lambda: bare.pulumi("up", *AT_ONCE))
        with fleet_project(60) as plain:
            plain_up = timed(lambda: plain.pulumi("up", *AT_ONCE))
    compare("60 models, plain pulumi up", [plain_up], "bare program", [bare_up], at_most=1.25)
    ups, destroys = {}, {}
    for models in (60, 240):
        with fleet_project(models) as ours:
            ups[models], destroys[models] = timed(ours.up), timed(ours.destroy)
    compare("60 models, first daskstack up", [ups[60]], "bare program", [bare_up], at_most=0.5)
    compare("240 models, first daskstack up", [ups[240]], "60 models", [ups[60]], at_most=4.5)
    compare("240 models, daskstack destroy", [destroys[240]], "60 models", [destroys[60]])
