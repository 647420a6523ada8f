"""The command lines of workers and schedulers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from daskstack.importing.draft import Draft, number
from daskstack.importing.pod_fields import VARIABLE_REFERENCE, is_same
from daskstack.importing.source import Value
from daskstack.protocol.quantities import parse_bytes
from daskstack.spec import CudaSpec

# How processes find and name each other. daskstack does that its own way, and nothing is lost.
_WIRING = ("--name", "--host", "--port", "--dashboard", "--no-dashboard", "--dashboard-address", "--no-nanny")
_PASSED_ON = (
    "--death-timeout",
    "--lifetime",
    "--lifetime-stagger",
    "--local-directory",
    "--preload",
    "--worker-class",
)
_PROGRAM = re.compile(r"dask(-cuda-worker|-worker|-scheduler)?")
_PROCESSES = "a worker is one process. Divide the group's cpu and memory, and raise its max"
_REASONS = {
    "--nworkers": _PROCESSES,
    "--nprocs": _PROCESSES,
    "--idle-timeout": "set scheduler.idle_timeout instead",
}


@dataclass(frozen=True)
class _Option:
    flag: str
    values: list[str]
    source: Value


def carry_entrypoint(draft: Draft, command: list[Value], args: list[Value]) -> list[Value]:
    """A container's `command` replaces its image's entrypoint. Returns the words from Dask's program on."""
    words = [*command, *args]
    texts = [word.text() for word in words]
    # A program with a path may not be on the image's PATH until its entrypoint has run.
    start = next((index for index, text in enumerate(texts) if _PROGRAM.fullmatch(text)), None)
    if not command or start is None:
        return words
    launcher = texts[:start]
    if launcher[-1:] == ["-m"] or any(map(VARIABLE_REFERENCE.search, launcher)):
        return words
    is_taken = draft.put("entrypoint", [text.replace("$$", "$") for text in launcher], command[0])
    return words[start:] if is_taken else words


def carry_command(draft: Draft, role: str, words: list[Value]) -> None:
    """A container's command and arguments. `role` is worker or scheduler."""
    lead = next((index for index, word in enumerate(words) if word.text().startswith("--")), len(words))
    program = " ".join(word.text() for word in words[:lead])
    if role == "worker" and re.fullmatch(r"(\S*/)?dask[- ]cuda[- ]worker( [^-\s]\S*)?", program):
        if draft.keys.get("gpus"):
            draft.put("worker", "cuda", words[0])
        else:
            words[0].note("this command is left out: give the group gpus and worker: cuda.")
    elif lead and not re.fullmatch(rf"(\S*/)?(python\S* -m )?dask[- ]{role}( [^-\s]\S*)?", program):
        words[0].note(f"this command is left out: every {role} runs `dask {role}`.")
    carry_options(draft, role, words[lead:])


def carry_options(draft: Draft, role: str, words: list[Value]) -> None:
    for option in _options(words):
        if option.flag in _WIRING or (option.flag in ("--nworkers", "--nprocs") and option.values == ["1"]):
            continue
        if any(map(VARIABLE_REFERENCE.search, option.values)):
            option.source.note(
                f"{option.flag} is left out: $(NAME) is not expanded. Write its value in full."
            )
        elif role != "worker" or not _carry_worker_option(draft, option):
            reason = _REASONS.get(option.flag) or (
                "if `dask worker` takes it, add it to worker_args"
                if role == "worker"
                else "a scheduler takes no arguments; use its dask_config"
            )
            option.source.note(f"{option.flag} is left out: {reason}.")


def _carry_worker_option(draft: Draft, option: _Option) -> bool:
    value, source = " ".join(option.values), option.source
    is_cuda = draft.keys.get("worker") == "cuda"
    # dask-cuda's options are those of each process, and a stack file's those of the whole worker.
    processes = int(draft.keys["gpus"]) if is_cuda else 1
    if is_cuda and (key := option.flag[2:].replace("-", "_")) in CudaSpec.model_fields:
        draft.put("cuda", {key: number(value) if value else True}, source)
    elif processes > 1 and option.flag in ("--nthreads", "--memory-limit", "--resources"):
        source.note(f"{option.flag} is left out: give the group its total, which is divided among its GPUs.")
    elif option.flag == "--nthreads":
        draft.put("threads", number(value), source)
    elif option.flag == "--memory-limit":
        if "memory" not in draft.keys:
            draft.put("memory", value, source)
        elif not is_same(parse_bytes, value, draft.keys["memory"]):
            source.note(f"Dask's limit is the pod's, so --memory-limit became {draft.keys['memory']}.")
    elif option.flag == "--resources":
        for pair in value.replace(",", " ").split():
            name, _, amount = pair.partition("=")
            if not (name == "GPU" and is_same(float, amount, draft.keys.get("gpus", 0))):
                draft.put("resources", {name: number(amount)}, source)
    elif option.flag in _PASSED_ON and len(option.values) == 1:
        draft.put("worker_args", [option.flag, value], source)
    else:
        return False
    return True


def _options(words: list[Value]) -> Iterator[_Option]:
    option = None
    for word in words:
        if match := re.fullmatch(r"(--[-\w]+)(?:[= ](.*))?", word.text(), re.DOTALL):
            if option:
                yield option
            option = _Option(match[1], [match[2]] if match[2] else [], word)
        elif option:
            option.values.append(word.text())
        else:
            word.note("this argument belongs to no option, and is left out.")
    if option:
        yield option
