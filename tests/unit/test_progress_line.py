"""The line that shows starts, on a real pseudo-terminal."""

import re
import textwrap

import pytest

from tests.support.terminal import Terminal

SETUP = """
import logging, sys, threading
from dataclasses import replace
from daskstack.protocol.progress import Progress
from daskstack.runtime import progress
progress.QUIET_SECONDS = 0
view, gpu = progress.ProgressView("m"), Progress("waiting for a node", 42, 95, group="gpu", wanted=4)
NEWS = "gpu: 0 of 4 workers: news"
"""
LINE = r"daskstack: gpu: 0 of 4 workers: waiting for a node, \d+ s \(usually 95 s\)"
NEWS = "daskstack: gpu: 0 of 4 workers: news"


def run(program, *flags, **options):
    return Terminal(SETUP + textwrap.dedent(program), *flags, **options)


def test_the_line_ticks_in_place_of_the_sentences_and_leaves_nothing_behind():
    with run("""
        view.show([gpu]); view.tell(NEWS); pause()
        view.clear(); pause()
        print(vars(sys.stderr).keys() & {"write", "flush"})
    """) as terminal:
        terminal.shows(LINE.replace(r"\d+", r"(?!42)\d+"))
        assert ", 42 s" in terminal.output
        terminal.resume()
        terminal.shows()
        terminal.resume()
        assert terminal.final_rows() == ["set()"]


def test_all_of_a_processs_starts_share_a_line_that_fits():
    program = """
        view.show([gpu])
        progress.ProgressView("m").show([gpu, Progress("starting", 5, group="cpu", wanted=1)])
        pause()
    """
    with run(program, columns=70) as terminal:
        terminal.shows(r"daskstack: gpu 0/4 node \d+ s \(~95 s\); cpu 0/1 starting \d+ s")
        terminal.resume()
        assert terminal.final_rows() == []


def test_the_line_makes_way_for_whatever_the_process_writes():
    with run("""
        logging.basicConfig(format="%(message)s")
        print("before", end="", flush=True)
        for write in (print, logging.error, view.tell, lambda text: print(text, file=sys.stderr)):
            view.show([gpu])
            write("mine")
        pause()
    """) as terminal:
        terminal.shows("before", "mine", "mine", "daskstack: mine", "mine", LINE)


def test_no_line_of_a_busy_thread_is_harmed():
    with run("""
        view.show([gpu])
        thread = threading.Thread(target=lambda: [print(number) for number in range(2000)])
        thread.start()
        while thread.is_alive():
            view.show([gpu])
    """) as terminal:
        assert terminal.final_rows() == list(map(str, range(2000)))


def test_a_progress_bar_keeps_its_row_and_the_news_comes_in_sentences():
    with run(r"""
        view.show([gpu])
        print("\r[##  ]", end="", flush=True)
        view.show([gpu]); view.tell(NEWS)
    """) as terminal:
        assert terminal.final_rows() == [f"[##  ]{NEWS}"]


def test_trouble_stays_on_the_screen_once():
    with run("""
        for trouble in ("FailedScaleUp: no stock", "FailedScaleUp: no stock", "FailedScaleUp: no quota"):
            view.show([replace(gpu, trouble=trouble)])
            view.tell(f"{NEWS}. {trouble}")
        pause()
    """) as terminal:
        terminal.shows(f"{NEWS}.*no stock", f"{NEWS}.*no quota", rf"{LINE}\. FailedScaleUp")


def test_ctrl_c_leaves_only_its_traceback():
    with run("view.show([gpu]); pause()") as terminal:
        terminal.shows(LINE)
        terminal.type("\x03")
        rows = terminal.final_rows()
    assert (rows[0], rows[-1]) == ("Traceback (most recent call last):", "KeyboardInterrupt")
    assert not re.search(LINE, "\n".join(rows))


def test_a_forked_child_leaves_the_line_to_its_parent():
    with run(
        """
        view.show([gpu])
        if not os.fork():
            sys.exit()
        os.wait(); os.write(1, b"!"); os._exit(0)
        """,
        "-Wignore",
    ) as terminal:
        assert re.fullmatch(f"{LINE}!", *terminal.final_rows())


@pytest.mark.parametrize(
    ("statement", "prompt"),
    [
        ("pass", ">>>"),
        ("input('name: ')", "name:"),
        ("import readline; input('name: ')", "name:"),
    ],
)
def test_at_a_prompt_each_step_is_told_once_and_no_line_is_drawn(statement, prompt):
    program = """
        def remind():
            pause()
            for start in (gpu, gpu, replace(gpu, doing="starting")):
                view.show([start]); view.tell(NEWS)
            view.show([gpu]); view.clear(); print("end")
        threading.Thread(target=remind).start()
    """
    with run(program, "-i") as terminal:
        terminal.shows(">>>")
        terminal.type(f"view.show([gpu]); {statement}\n")
        terminal.shows(typed := ">>> view.*", prompt)
        before = len(terminal.output)
        terminal.resume()
        terminal.shows(typed, f"{prompt} {NEWS}", NEWS, "end")
        assert "usually" not in terminal.output[before:]


@pytest.mark.parametrize(
    ("setting", "rows"),
    [
        ("os.environ['TERM'] = 'dumb'", [NEWS]),
        ("logging.getLogger('daskstack').setLevel('ERROR')", []),
        ("logging.basicConfig(filename=os.devnull)", []),
        ("logging.basicConfig(stream=sys.stdout, format='%(message)s')", [NEWS]),
        ("sys.stderr = open(os.devnull, 'w')", []),
    ],
)
def test_there_is_no_line_unless_the_news_goes_to_a_capable_terminal(setting, rows):
    with run(f"{setting}\nview.show([gpu]); view.tell(NEWS)") as terminal:
        assert terminal.final_rows() == rows and "\x1b" not in terminal.output
