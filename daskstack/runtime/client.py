"""`connect`: a Dask client for one model of a stack."""

import asyncio
import os
import warnings
from typing import Any, get_args

import dask.config
from dask.utils import parse_timedelta
from distributed import Client, Security
from distributed.versions import VersionMismatchWarning

from daskstack.errors import ConnectError, DaskStackError, UnknownModelError, suggest
from daskstack.protocol.channel import Credentials
from daskstack.protocol.constants import ENVIRONMENT_TOPIC, MODEL_VARIABLE, NEWS_TOPIC
from daskstack.runtime.client_hooks import distinct_keys, optimize_array, optimize_bag
from daskstack.runtime.cluster import ModelHandle
from daskstack.runtime.transport.controller_client import WAKE_SECONDS, Access, say
from daskstack.runtime.transport.discovery import Outputs, Source, choose_stack, find_stacks
from daskstack.runtime.version_check import Check, by_place, check_environments

_ANSWER_SECONDS = 60
_OPTIMIZERS = {"array_optimize": optimize_array, "bag_optimize": optimize_bag}
_open_clients: set[str] = set()


def connect(
    env: str | None = None,
    model: str | None = None,
    *,
    outputs: Source | None = None,
    stack: str | None = None,
    check: Check = "strict",
    timeout: float | str = WAKE_SECONDS,
    **client_options: Any,
) -> "StackClient":
    """Connect to a model's scheduler, waking it if it sleeps. Closing the client leaves the stack alone.

    Args:
        env: the environment, as in `stacks/<env>.yaml`.
        model: the model's name. Optional if the stack has only one.
        outputs: a file from `daskstack outputs`, or its content. By default, the file that
            `DASKSTACK_OUTPUTS` names, or else the Pulumi stack of the current project.
        stack: the `DaskStack`'s name, where one program has several with this model.
        check: "strict" raises where this Python or Dask cannot work with the model's, and warns of
            other differences; "warn" only warns; "off" does neither.
        timeout: how long the scheduler may take to start.
        client_options: passed to `distributed.Client`, such as `asynchronous=True`.
    """
    if check not in get_args(Check):
        raise ConnectError(f"check={check!r} is not a choice. {suggest(check, get_args(Check))}")
    found, model = locate(env, model, outputs, stack)
    return StackClient(found, model, check, parse_timedelta(timeout), **client_options)


def locate(
    env: str | None, model: str | None, outputs: Source | None, stack: str | None
) -> tuple[Outputs, str]:
    model = model or os.environ.get(MODEL_VARIABLE)
    found = choose_stack(find_stacks(env, outputs), model, stack)
    if model is None and len(found.models) != 1:
        raise UnknownModelError(f"Name one of the models of {found.env!r}: {', '.join(found.models)}.")
    return found, model or next(iter(found.models))


def security_for(credentials: Credentials) -> Security:
    return Security(
        require_encryption=True,
        tls_ca_file=credentials.ca,
        tls_client_cert=credentials.cert,
        tls_client_key=credentials.key,
    )


def _restrictions(options: dict[str, Any]) -> object:
    resources, workers = options.get("resources"), options.get("workers")
    if not resources and not workers:
        return None
    return sorted((resources or {}).items()), sorted(
        map(str, [workers] if isinstance(workers, str | int) else workers or ())
    )


class StackClient(Client):
    """A `distributed.Client` that wakes its scheduler, and tells why its work waits.

    The overridden methods are Dask's private ones: it has no public hook for connecting.
    """

    cluster: ModelHandle

    def __init__(
        self, outputs: Outputs, model: str, check: Check, wake_seconds: float, **options: Any
    ) -> None:
        self._access, self._model, self._wake_seconds = Access(outputs), model, wake_seconds
        self._check = check
        # Our own check says the same more precisely, and is silent about what does no harm.
        warnings.filterwarnings("ignore", category=VersionMismatchWarning, module="distributed.client")
        options = {"direct_to_workers": False} | options
        # The real address is known only once the controller has answered.
        super().__init__(outputs.controller, security=security_for(outputs.credentials), **options)

    def start(self, **kwargs: Any) -> None:
        try:
            super().start(**kwargs)
        except BaseException:
            self.close()  # or its thread would outlive the error
            raise

    async def _start(self, *args: Any, **kwargs: Any) -> Any:
        try:
            async with self._access.awake(self._model, self._wake_seconds) as address:
                await self.rpc.start()
                hello = await asyncio.wait_for(self.rpc(address).daskstack_hello(), _ANSWER_SECONDS)
                self._check_environments(hello["environments"], self._check)
                self._start_arg = address
                await super()._start(*args, **kwargs)
            self.cluster = await ModelHandle.attach(self, self._access, self._model, hello)
        except (OSError, asyncio.TimeoutError) as error:
            await self._close()
            raise ConnectError(f"The scheduler of {self._model!r} is awake but silent: {error!r}") from None
        except BaseException:
            await self._close()
            raise
        self._follow_news()
        _open_clients.add(self.id)
        dask.config.set({key: ours for key, ours in _OPTIMIZERS.items() if key not in dask.config.config})
        for warning in hello["warnings"]:
            warnings.warn(warning, RuntimeWarning, stacklevel=1)
        return self

    def submit(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        with distinct_keys(_restrictions(kwargs)):
            return super().submit(func, *args, **kwargs)

    def map(self, func: Any, *iterables: Any, **kwargs: Any) -> Any:
        with distinct_keys(_restrictions(kwargs)):
            return super().map(func, *iterables, **kwargs)

    async def _reconnect(self) -> None:
        say(f"lost the scheduler of {self._model}, and the results on it; reconnecting")
        # Dask cancels the futures first, and then tries for this long.
        patience, self._timeout = self._timeout, self._wake_seconds
        try:
            await super()._reconnect()
        finally:
            self._timeout = patience

    async def _ensure_connected(self, timeout: float | None = None) -> None:
        if self.cluster is None:
            await super()._ensure_connected(timeout=timeout)
            return
        try:
            async with self._access.awake(self._model, self._wake_seconds):
                await super()._ensure_connected(timeout=_ANSWER_SECONDS)
        except DaskStackError as error:
            say(f"cannot reconnect, so this client is closed. {error}")
            await self._close()
            return
        self._follow_news()
        await self.cluster.renew_holds()

    async def _close(self, *args: Any, **kwargs: Any) -> None:
        _open_clients.discard(self.id)
        for key, ours in _OPTIMIZERS.items():
            # Any other scheduler would not understand the marks that these put in place of annotations.
            if not _open_clients and dask.config.config.get(key) is ours:
                del dask.config.config[key]
        await super()._close(*args, **kwargs)
        await self._access.aclose()

    def _follow_news(self) -> None:
        self.subscribe_topic(NEWS_TOPIC, lambda event: say(event[1]))
        # By now there is no call to raise from.
        check: Check = "off" if self._check == "off" else "warn"
        self.subscribe_topic(ENVIRONMENT_TOPIC, lambda event: self._check_environments(event[1], check))

    def _check_environments(self, environments: dict[str, Any], check: Check) -> None:
        check_environments(self._access.outputs.env, self._model, by_place(environments), check)
