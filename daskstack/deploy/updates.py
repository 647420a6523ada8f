"""`preview`, `up` and `destroy` of an environment, each as the runs of Pulumi that it takes."""

from collections.abc import Callable, Mapping

from daskstack.deploy import protection
from daskstack.deploy.bulk import runs as bulk
from daskstack.deploy.bulk.runs import AT_ONCE, User
from daskstack.deploy.impact import impact
from daskstack.deploy.pulumi_stack import PulumiStack
from daskstack.errors import count
from daskstack.host.project import Project
from daskstack.plan import StackPlan
from daskstack.plan.review import load_reviewed
from daskstack.protocol.client_controller import StatusReport

# By the name of the DaskStack.
Statuses = Mapping[str, StatusReport]


class Update:
    """An environment's stack file, and the Pulumi stack that is to match it."""

    def __init__(self, project: Project, env: str, *, may_downgrade: bool = False) -> None:
        self._project, self._env, self._may_downgrade = project, env, may_downgrade
        # The warnings are left to the Pulumi program, which finds the same.
        self.plan: StackPlan = load_reviewed(project.stack_file(env), env, project=project.root)[0]
        self._is_local = self.plan.spec.target == "local"

    def variables(self, tell: Callable[[str], None]) -> dict[str, str]:
        return self._stack(tell, guard=False).variables(needs_plugins=not self._is_local)

    def preview(
        self, tell: Callable[[str], None], *, as_json: bool, refresh: bool, running: Statuses
    ) -> None:
        stack = self._stack(tell)
        stack.perform("preview", *_flags(json=as_json, refresh=refresh))
        self._tell_impact(stack, tell, running, now=False)

    def up(self, user: User, *, refresh: bool, running: Statuses, now: bool = False) -> None:
        stack, has_agreed = self._stack(user.tell), user.confirm is None
        self._tell_impact(stack, user.tell, running, now=now)
        if not self._is_local:
            bulk.recover(stack, user)
            if len(self.plan.spec.models) >= bulk.FEWEST_MODELS:
                if refresh:
                    stack.perform("refresh", *_unasked(has_agreed))
                    refresh = False
                has_agreed |= bulk.up(stack, user)
        stack.perform("up", *_unasked(has_agreed), *_flags(refresh=refresh))

    def _tell_impact(
        self, stack: PulumiStack, tell: Callable[[str], None], running: Statuses, *, now: bool
    ) -> None:
        """It takes a preview of its own, so only when something is running."""
        if any(model.is_busy for report in running.values() for model in report.models.values()):
            steps = stack.preview_steps()
            timeouts = {name: model.update_timeout for name, model in self.plan.spec.models.items()}
            for name, report in running.items():
                for sentence in impact(name, report, steps, timeouts, now=now):
                    tell(sentence)

    def _stack(self, tell: Callable[[str], None], *, guard: bool = True) -> PulumiStack:
        stack = PulumiStack(
            self._project, self._env, needs_plugins=not self._is_local, may_downgrade=self._may_downgrade
        )
        if not stack.exists():
            tell(f"Creating the Pulumi stack {self._env!r} ...")
            stack.create()
        elif guard:
            protection.check_update(self._project, self._env, self.plan)
        return stack


def destroy(stack: PulumiStack, user: User) -> None:
    """Does not read the stack file: a stack must go even if its file is broken or gone."""
    bulk.recover(stack, user)
    has_agreed = bulk.destroy(stack, user) or user.confirm is None
    stack.perform("destroy", *_unasked(has_agreed))
    # Pulumi reports success when Ctrl-C on its terminal stops it between two deletions.
    if left := stack.resources():
        user.tell(
            f"Stopped with {count(len(left), 'resource')} left. Run `daskstack destroy {stack.env}` again."
        )
        raise KeyboardInterrupt
    stack.forget()


def _unasked(has_agreed: bool) -> tuple[str, ...]:
    return AT_ONCE if has_agreed else ()


def _flags(**chosen: bool) -> list[str]:
    return [f"--{name}" for name, is_chosen in chosen.items() if is_chosen]
