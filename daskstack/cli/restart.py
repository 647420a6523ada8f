"""`daskstack restart`."""

from daskstack.cli.terminal import Env, Model, StackName, Yes, confirm, out, progress, require_consent
from daskstack.operations import running_work
from daskstack.runtime.transport.controller_client import ask_status
from daskstack.runtime.transport.discovery import choose_stack, find_stacks, unknown_model


def restart(env: Env, model: Model, yes: Yes = False, stack: StackName = None) -> None:
    """End a model's running work, with its schedulers and workers. The next job gets new ones."""
    found = choose_stack(find_stacks(env), model, stack)
    models = ask_status(found).models
    if model not in models:
        raise unknown_model(found.env, model, list(models))
    if models[model].is_busy:
        progress.print(f"This ENDS the running work of {models[model].describe_work(model)}.")
        require_consent(yes, "restart")
        if not yes:
            confirm("Do you want to go on?")
    was_awake = running_work.restart(found, model)
    out.print(
        f"{model} is restarted." if was_awake else f"{model} is asleep, so there is nothing to restart."
    )
