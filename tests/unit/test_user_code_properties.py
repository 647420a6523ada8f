"""Random projects, against git itself."""

import os
import subprocess
import tempfile
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st

from daskstack.user_code.code import Code
from daskstack.user_code.collect import collect
from tests.unit.test_user_code import names, write

FOLDERS = ["", "a/", "b/", "a/b/", "a/b/a/", "b/c d/"]
PATHS = [f"{folder}{name}" for folder in FOLDERS for name in ("x.py", "ab", "x.c", "#x", "]")]
PIECES = [
    "*",
    "**",
    "?",
    "a",
    "b",
    "x",
    ".py",
    ".c",
    "[ab]",
    "[!a]",
    "[a-c]",
    "[]]",
    "[[:alpha:]]",
    "[",
    "pkg",
]
PIECES += ["\\#", "c\\ d", "\\x"]
segments = st.lists(st.sampled_from(PIECES), min_size=1, max_size=2).map("".join)
# Against its manual, git lets "a**/" match no folder at all.
segments = segments.filter(lambda segment: segment[0] == "*" or not segment.endswith("**"))
rules = st.tuples(
    st.sampled_from(["", "", "!", "/", "!/", "#"]),
    st.lists(segments, min_size=1, max_size=3).map("/".join),
    st.sampled_from(["", "", "/", " ", "\r"]),
).map("".join)
ignores = st.dictionaries(st.sampled_from(["", "pkg/", "pkg/a/"]), st.lists(rules, max_size=5).map("\n".join))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(ignores)
@example({"pkg/": "*.c\r"})
@example({"": "*\n![!a]"})
@example({"": "*\n!*/\n!*.py"})
@example({"": "pkg/**/b/\n*.c", "pkg/a/": "!x.c"})
@example({"pkg/": "a/**\n!a/b/\n!a/b/x.py"})
def test_the_files_sent_are_those_that_git_would_add(ignores):
    with tempfile.TemporaryDirectory() as folder:
        root = write(Path(folder), {f"pkg/{path}": "" for path in ("__init__.py", *PATHS)})
        write(root, {f"{place}.gitignore": text for place, text in ignores.items()})
        # A folder that is named is taken even if it is ignored.
        write(root, {".gitignore": ignores.get("", "") + "\n!/pkg/", ".git/HEAD": "ref: refs/heads/main"})
        write(root, {".git/objects/none": "", ".git/refs/none": ""})
        command = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.gitignore"]
        listed = subprocess.run(
            command, cwd=root, env={"PATH": os.environ["PATH"]}, capture_output=True, check=True
        )
        expected = [path for path in listed.stdout.decode().split("\0") if path and ".gitignore" not in path]
        assert names(collect(root / "pkg")) == sorted(expected)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(PATHS), st.text("ab\n", max_size=5), min_size=1))
def test_the_digest_depends_on_paths_and_contents_alone(files):
    files = {"__init__.py": "", **files}
    with tempfile.TemporaryDirectory() as folder:
        first = collect(write(Path(folder, "one/pkg"), files))
        other = write(Path(folder, "two/pkg"), dict(reversed(files.items())))
        os.utime(other / "__init__.py", (1, 1))
        assert collect(other).archive() == first.archive()
        assert Code.from_archive(first.archive()).manifest.digest == first.manifest.digest
        path = max(files)
        assert collect(write(other, {path: files[path] + "a"})).manifest.digest != first.manifest.digest
