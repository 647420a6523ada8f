"""A stack's status as lines of a given width. Pure."""

import math
import textwrap
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.text import Text

from daskstack.cli.jobs_view import job_table
from daskstack.errors import count, printable
from daskstack.operations.status import StackStatus
from daskstack.protocol import shares
from daskstack.protocol.reports import GenerationStatus, GroupStatus, ModelStatus, for_up_to

# Each figure's title, and a shorter one for narrow terminals.
_TITLES = {
    "wanted": ("wanted", "want"),
    "queued": ("queued", "queue"),
    "starting": ("starting", "start"),
    "running": ("running", "run"),
    "blocked": ("blocked", "block"),
    "draining": ("draining", "drain"),
    "waiting_tasks": ("tasks waiting", "tasks"),
}
# These have a column only while some group has any.
_SELDOM = ("queued", "blocked")
_PRICE = "usd_per_hour"
# A stack with more groups than this shows only those in use.
_FEW_GROUPS = 12
_LONGEST_NAME = 28
_MOST_JOBS, _MOST_FAILURES = 10, 5
_GAP = "  "
_INDENT = "    "


def render(report: StackStatus, width: int, *, everything: bool = False) -> list[Text]:
    """What needs attention comes first, since `--watch` has only one screen."""
    models = report.models
    jobs = _jobs(report, width, everything=everything)
    everything = everything or sum(len(model.groups) for model in models.values()) <= _FEW_GROUPS
    listed = sorted(
        (name for name, model in models.items() if everything or _is_busy(model)),
        key=lambda name: not _has_news(models[name]),
    )
    lines = _wrap(_title(report), width, "bold")
    for warning in report.warnings:
        lines += _wrap(f"warning: {warning}", width, "yellow")
    for name, pool in sorted(report.pools.items()):
        lines += _pool(name, pool, width)
    if listed:
        table = _Table.fit(report, {name: models[name] for name in listed}, width)
        lines += [Text(), table.header()]
        for name in listed:
            lines += table.rows(name, models[name], everything=everything)
    lines += jobs
    for state, heading, style in (("awake", "awake, with no workers", "green"), ("asleep", "asleep", "dim")):
        if names := [name for name, model in models.items() if model.state == state and name not in listed]:
            lines += [Text(), Text(heading, "bold"), *(Text(row, style) for row in _columns(names, width))]
    return lines


def _jobs(report: StackStatus, width: int, *, everything: bool) -> list[Text]:
    unfinished = [job for job in report.jobs if not job.is_finished]
    failed = [job for job in report.jobs if job.is_finished]
    shown = report.jobs if everything else unfinished[:_MOST_JOBS] + failed[:_MOST_FAILURES]
    if not shown:
        return []
    runs = [job.state for job in unfinished if job.kind == "run"]
    figures = {
        "running": runs.count("running"),
        "pending": runs.count("pending"),
        "connected": len(unfinished) - len(runs),
        "failed in the last day": len(failed),
    }
    title = "jobs: " + ", ".join(f"{number} {what}" for what, number in figures.items() if number)
    lines = [Text(), *_wrap(title, width, "bold"), *job_table(shown, time.time(), width)]
    if more := len(report.jobs) - len(shown):
        lines += _wrap(f"... and {more} more in `daskstack jobs {report.env}`", width, "dim")
    return lines


def crop(lines: list[Text], height: int) -> list[Text]:
    if len(lines) <= height:
        return lines
    kept = lines[: max(height - 1, 0)]
    return [*kept, Text(f"... {len(lines) - len(kept)} more lines without --watch", "dim")]


def _title(report: StackStatus) -> str:
    models = report.models.values()
    awake = sum(model.state != "asleep" for model in models)
    workers = sum(
        one.running + one.blocked + one.draining for model in models for one in model.groups.values()
    )
    parts = [f"{awake} of {count(len(models), 'model')} awake", count(workers, "worker")]
    if costs := [cost for cost in map(report.model_cost, report.models) if cost is not None]:
        parts.append(f"${sum(costs):.2f} an hour for their pods")
    return f"{report.env} on {report.target}: {', '.join(parts)}"


def _pool(name: str, pool: shares.PoolStatus, width: int) -> list[Text]:
    """Nothing while nobody waits for it."""
    if not pool.queue:
        return []
    lines = [Text(), *_wrap(f"{shares.describe_pool(name, pool.capacity)} is full", width, "bold")]
    if pool.holders:
        lines += _wrap(f"held by {shares.listed(pool.holders)}", width, "", _INDENT)
    return lines + _wrap(f"in line: {', '.join(pool.queue)}", width, "yellow", _INDENT)


def _reason(state: ModelStatus | GroupStatus) -> str:
    """A plain start shows in the figures already."""
    return "" if state.reason == "starting" else state.reason


def _is_in_use(group: GroupStatus) -> bool:
    return bool(group.reason) or any(getattr(group, key) for key in _TITLES)


def _is_busy(model: ModelStatus) -> bool:
    return (
        model.state in ("waking", "unresponsive")
        or bool(model.last_failure or _versions(model))
        or any(map(_is_in_use, model.groups.values()))
    )


def _versions(model: ModelStatus) -> list[str]:
    """A line for each generation, where there are several or the one is old."""
    is_plain = len(model.generations) < 2 and not any(one.outdated for one in model.generations)
    return (
        [] if is_plain else [_version(one) for one in sorted(model.generations, key=lambda one: one.outdated)]
    )


def _version(one: GenerationStatus) -> str:
    age = (
        f"old version{for_up_to(math.inf if one.ends_in is None else one.ends_in)}"
        if one.outdated
        else "current"
    )
    runs = [one.image, f"code {one.code[:8]}" if one.code else "the image's code"]
    figures = (
        [count(one.clients, "client"), count(one.workers, "worker")] if one.state == "awake" else [one.state]
    )
    return printable(f"{age}: {', '.join(filter(None, [*runs, *figures]))}")


def _has_news(model: ModelStatus) -> bool:
    return bool(_reason(model) or model.last_failure) or any(map(_reason, model.groups.values()))


def _label(name: str, model: ModelStatus) -> Text:
    style = {"awake": "green", "waking": "yellow", "unresponsive": "red", "asleep": "dim"}[model.state]
    # In words too, for terminals without colour.
    return Text(name if model.state == "awake" else f"{name} ({model.state})", style)


@dataclass(frozen=True)
class _Table:
    """Not Rich's own, in which a reason cannot span the row and would be folded into a sliver."""

    report: StackStatus
    width: int
    name_width: int
    group_width: int
    titles: dict[str, str]

    @classmethod
    def fit(cls, report: StackStatus, models: dict[str, ModelStatus], width: int) -> "_Table":
        groups = [group for model in models.values() for group in model.groups]
        group_width = max(map(len, ["group", *groups]))
        price = {_PRICE: "   $/h"} if any(report.model_cost(name) is not None for name in models) else {}
        labels = [len("model"), *(len(_label(name, model)) for name, model in models.items())]
        usual = max(length for length in labels if length <= _LONGEST_NAME)
        figures = [group for model in models.values() for group in model.groups.values()]
        keys = [key for key in _TITLES if key not in _SELDOM or any(getattr(one, key) for one in figures)]
        for length in (0, 1):
            titles = {key: _TITLES[key][length] for key in keys} | price
            room = width - group_width - len(_GAP) - sum(len(_GAP + title) for title in titles.values())
            if room >= usual:
                break
        # Without room for them, all names get lines of their own.
        return cls(report, width, usual if room >= usual else 0, group_width, titles)

    def header(self) -> Text:
        lead = "model" if self.name_width else ""
        return self._row(Text(lead), "group", map(Text, self.titles.values()), "bold")

    def rows(self, name: str, model: ModelStatus, *, everything: bool) -> Iterator[Text]:
        groups = {group: one for group, one in model.groups.items() if everything or _is_in_use(one)}
        lead, logs = _label(name, model), f"daskstack logs {self.report.env} {name}"
        if (
            len(lead) > self.name_width
            or _reason(model)
            or model.last_failure
            or _versions(model)
            or not groups
        ):
            yield lead
            yield from self._explain(_reason(model), logs)
            yield from _wrap(self.report.last_failure(name), self.width, "yellow", _INDENT)
            for version in _versions(model):
                yield from _wrap(version, self.width, "cyan", _INDENT)
            lead = Text()
        for group, state in groups.items():
            yield self._row(lead, group, (self._figure(name, group, key) for key in self.titles))
            yield from self._explain(_reason(state), f"{logs} --group {group}")
            lead = Text()

    def _figure(self, model: str, group: str, key: str) -> Text:
        if key == _PRICE:
            cost = self.report.group_cost(model, group) or 0
            return Text(f"{cost:.2f}", "" if cost else "dim")
        value = getattr(self.report.models[model].groups[group], key)
        return Text(str(value), "" if value else "dim")

    def _row(self, lead: Text, group: str, figures: Iterator[Text], style: str = "") -> Text:
        row = Text.assemble(lead, " " * (self.name_width - len(lead)), _GAP, style=style)
        row.append(group.ljust(self.group_width))
        for title, figure in zip(self.titles.values(), figures, strict=True):
            row.append(" " * max(len(_GAP + title) - len(figure), 1)).append(figure)
        return row

    def _explain(self, reason: str, logs: str) -> Iterator[Text]:
        """Of a crashed process's output, only the last line."""
        paragraphs = printable(reason.expandtabs()).strip().splitlines()
        if len(paragraphs) > 1:
            paragraphs = [paragraphs[0].removesuffix(" Its last lines:"), paragraphs[-1], f"See `{logs}`."]
        for paragraph in paragraphs:
            yield from _wrap(paragraph, self.width, "yellow", _INDENT)


def _wrap(text: str, width: int, style: str, indent: str = "") -> list[Text]:
    lines = textwrap.wrap(text, max(width - len(indent), 1), break_on_hyphens=False)
    return [Text(indent + line, style) for line in lines]


def _columns(names: Sequence[str], width: int) -> list[str]:
    """Down and then across, as `ls` does."""
    for height in range(1, len(names) + 1):
        columns = [names[index * height :][:height] for index in range(math.ceil(len(names) / height))]
        widths = [max(map(len, column)) for column in columns]
        if sum(widths) + len(_GAP) * len(widths) <= width:
            break
    rows = zip(*([*column, *[""] * (height - len(column))] for column in columns), strict=True)
    return [(_GAP + _GAP.join(map(str.ljust, row, widths))).rstrip() for row in rows]
