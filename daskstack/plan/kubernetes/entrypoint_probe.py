"""Ends a container whose image's ENTRYPOINT will never run Dask, and leaves the reason in the pod's status.

Time cannot tell such an entrypoint from one that installs packages for minutes, so the probe looks at the
processes that hold daskstack's arguments. Wherever it is in doubt, or lacks a tool, it leaves them alone.
"""

from typing import Any

from daskstack.protocol.constants import CODE_ARCHIVE, HTTP_PORT, TERMINATION_LOG

# The controller knows the verdict by its first word.
VERDICT = (
    "EntrypointIgnoresArguments: the image's ENTRYPOINT runs a program of its own, and not the command that "
    "it is given. Set `entrypoint: []` beside the image in the stack file. If it would have run that command "
    "in the end, write its words there instead."
)

_SHELL_USES_ARGUMENTS = (
    r"\$\{?[@*#!1-9]|BASH_ARGV|(^|[;&|({[:space:]])(\.|source|eval|for|getopts)[[:space:]]"
)
_STARTS_PROGRAMS = r"exec[lv]|subprocess|spawn|system\(|[Pp]open|runpy"
_WAITS_BY_ITSELF = r"while |sleep\(|forever|pause\(|wait\("

# $1 is the verdict, and $2 the file to leave it in. The steps:
# 1. If Dask's port is open, all is well. This takes only built-in commands, since it runs for the pod's life.
# 2. The container's processes are those with the probe's own root mount. Those that are not Dask, yet have
#    "dask" on their command line, hold the arguments. If there is none, the arguments were dropped.
# 3. Every holder must be ruled out. That is an init; a shell whose script never reads its arguments; a
#    program that listens on a port; or a childless Python script that waits by itself and never reads them.
#    No Python script is ruled out whose source could start a program.
SCRIPT = rf"""exec 2> /dev/null
set -f
verdict=$1 report=$2 sockets= pids= holders=
for table in tcp tcp6; do
  while read -r _ address _ state _ _ _ _ _ inode _; do
    case $state$address in
      0A*:{HTTP_PORT:04X}) exit 0;;
      0A*) sockets="$sockets $inode";;
      [0-9]*) break;;
    esac
  done < /proc/net/$table
done
command -v grep && command -v tr && read -r ours < /proc/self/mountinfo || exit 0
set +f; set -- /proc/[0-9]*; set -f
for process; do
  read -r root < $process/mountinfo && [ "$root" = "$ours" ] && [ $process != /proc/$$ ] || continue
  pids="$pids ${{process#/proc/}}"
  case $(tr '\0' ' ' < $process/cmdline) in
    '' | dask* | */dask\ * | *-m\ dask*) exit 0;;
    *dask*) holders="$holders $process";;
  esac
done
mentions() {{ printf %s "$line" | grep -Eq "$1" - ${{script:+"$script"}} || [ $? != 1 ]; }}
for process in $holders; do
  line=$(tr '\0' ' ' < $process/cmdline) script=
  set -- $line
  program=${{1##*/}}
  shift
  while case $1 in -c | -m) false;; -*) shift;; *) false;; esac; do :; done
  case $1 in -*) ;; /*) script=$1;; *) script=$process/cwd/$1;; esac
  case $script in */{CODE_ARCHIVE}) exit 0;; esac
  case $program in
    tini* | dumb-init | docker-init | catatonit) continue;;
    sh | ash | dash | bash) [ "$1" != -m ] && ! mentions '{_SHELL_USES_ARGUMENTS}' && continue; exit 0;;
    python*) ! mentions '{_STARTS_PROGRAMS}' || exit 0;;
  esac
  for inode in $sockets; do
    ls -l $process/fd | grep -Fq "socket:[$inode]" && continue 2
  done
  case $program:$script in python*:*.py | python*:) ;; *) exit 0;; esac
  [ -r ${{script:-$process}} ] && mentions '{_WAITS_BY_ITSELF}' && ! mentions argv || exit 0
  for pid in $pids; do
    grep -q "^PPid:.${{process#/proc/}}$" /proc/$pid/status && exit 0
  done
done
[ "$pids" ] || exit 0
set -- $pids
echo "$verdict" > "$report"
echo "$verdict" >> /proc/$1/fd/2
kill -KILL $pids
exit 0"""


def probe() -> dict[str, Any]:
    """For `livenessProbe`, the one kind that delays no pod's readiness. The kubelet never acts on it."""
    # Kubernetes reads $$ as $.
    command = [
        "/bin/sh",
        "-c",
        SCRIPT.replace("$", "$$"),
        "check-entrypoint",
        VERDICT,
        TERMINATION_LOG,
    ]
    return {
        "exec": {"command": command},
        "initialDelaySeconds": 15,
        "periodSeconds": 20,
        "timeoutSeconds": 15,
        "failureThreshold": 2**31 - 1,
    }
