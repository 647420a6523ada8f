"""Runs a program without the engine, to see what it asks of Google and of Kubernetes."""

import asyncio
import contextlib
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pulumi
from pulumi.runtime import settings, stack

from tests.support.gcp import Google, kind_of


@dataclass
class Recording(pulumi.runtime.Mocks):
    google: Google = field(default_factory=Google)
    # As (token, logical name, inputs, provider).
    asked: list = field(default_factory=list)
    warnings: list = field(default_factory=list)

    def inputs(self, kind):
        return {
            name: inputs
            for token, name, inputs, _ in self.asked
            if kind_of(token) == kind and "index" not in token
        }

    def of_google(self):
        return [(token, inputs) for token, _, inputs, _ in self.asked if token.startswith("gcp:")]

    def new_resource(self, args):
        inputs = self.google.check(args.typ, args.name, {}, args.inputs) if args.custom else args.inputs
        self.asked.append((args.typ, args.name, inputs, args.provider))
        if args.resource_id:
            return args.resource_id, self.google.resources[args.resource_id][1]
        if args.typ.startswith("gcp:"):
            return self.google.create(args.typ, inputs)
        if args.typ.startswith("kubernetes:"):
            return args.name, args.inputs | {"metadata": {"name": args.name} | args.inputs["metadata"]}
        return args.name, args.inputs

    def call(self, args):
        return self.google.invoke(args.token, args.args)


def record(program, *, env="prod", config=None, recording=None):
    """Pulumi keeps its settings by context, so a thread of its own keeps runs apart."""
    recording = recording or Recording()
    logger = logging.Logger("pulumi", logging.WARNING)
    logger.warning = recording.warnings.append

    # The mocks want a loop in each thread that calls them, and would leave their own unclosed.
    spare = asyncio.new_event_loop()

    async def run():
        callers = ThreadPoolExecutor(1, initializer=asyncio.set_event_loop, initargs=(spare,))
        asyncio.get_running_loop().set_default_executor(callers)
        settings.reset_options()
        settings.set_root_resource(None)
        pulumi.runtime.set_all_config(config or {})
        pulumi.runtime.set_mocks(recording, project="test", stack=env, preview=False, logger=logger)
        await stack.run_pulumi_func(program)

    with contextlib.closing(spare), ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, run()).result()
    return recording
