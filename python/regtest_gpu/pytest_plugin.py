"""Runs tests that are marked `hunt` under `regtest hunt`, and collects replay files as tests."""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import warnings
from pathlib import Path
from typing import Any, Iterator, Sequence

import pytest

CLEAN, FAULT, INCONCLUSIVE = 0, 1, 3
# The statuses of a trial whose test has called `pytest.xfail` or `pytest.skip`.
XFAILED, SKIPPED = 76, 77
FINDINGS_FOLDER = "regtest-findings"
# The first line counts too, so that a file which was cut short fails, and is not overlooked.
REPLAY_MARK = re.compile(rb"^\s*\[replay[].]|^# Running this file runs the code", re.MULTILINE)


class PartialSearchWarning(pytest.PytestWarning):
    """A hunt found no fault, and did not search everything."""


HAS_XFAILED = pytest.StashKey[bool]()


def run_regtest(command: str, arguments: Sequence[str], folder: Path) -> tuple[int, dict[str, Any]]:
    """Gives the exit status and the report. Fails the test if there is no verdict."""
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    program = shutil.which("regtest", path=search_path)
    if program is None:
        pytest.fail("the regtest command is not on your PATH", pytrace=False)
    done = subprocess.run([program, command, "--json", *arguments], cwd=folder, stdin=subprocess.DEVNULL, check=False, capture_output=True, encoding="utf-8", errors="replace")
    if not done.stdout or done.returncode not in (CLEAN, FAULT, INCONCLUSIVE):
        pytest.fail(done.stderr or f"regtest exited with status {done.returncode}", pytrace=False)
    return done.returncode, json.loads(done.stdout)


def fail_with_findings(report: dict[str, Any]) -> None:
    lines = []
    for finding in report["findings"]:
        lines.append(f"{finding['kind']}: {finding['summary']}")
        lines += [f"{label}: {finding[key]}" for label, key in [("cause", "cause"), ("advice", "advice"), ("replay", "replay_command")] if finding[key]]
        lines += [f"  {line}" for line in finding["output"]]
    lines += [f"note: {note}" for note in report["notes"]]
    pytest.fail("\n".join(lines), pytrace=False)


def interpreter() -> str:
    """A replay file that names it without its path works on another machine too."""
    name = os.path.basename(sys.executable)
    return name if shutil.which(name) == sys.executable else sys.executable


def own_options(config: pytest.Config) -> list[str]:
    """Those on the command line that the project has added to pytest, which lists them nowhere in public."""
    added = {name for option in config._parser._anonymous.options for name in option.names()}
    return sorted(added & {word.partition("=")[0] for word in config.invocation_params.args})


class HuntedTest(pytest.Item):
    """Takes a marked test's place, so that its fixtures are set up only in the trials."""

    def __init__(self, *, test: pytest.Item, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.test = test
        self.own_markers = test.own_markers
        self.keywords.update(test.keywords)

    def runtest(self) -> None:
        marker = self.get_closest_marker("hunt")
        assert marker is not None
        self.hunt(*marker.args, **marker.kwargs)

    def hunt(self, time: str = "30s", *, complete: bool = False, options: Sequence[str] = ()) -> None:
        folder = self.config.invocation_params.dir
        test = f"{os.path.relpath(self.path, folder)}::{self.nodeid.partition('::')[2]}"
        settings = ["-c", os.path.relpath(self.config.inipath, folder)] if self.config.inipath else []
        strict_threads = "-Werror::pytest.PytestUnhandledThreadExceptionWarning"
        trial = [interpreter(), "-m", "pytest", "-q", "-pno:cacheprovider", strict_threads, "--in-hunt", *settings, test]
        status, report = run_regtest("hunt", ["--complete", "--time", str(time), *options, "--", *trial], folder)

        summaries = [finding["summary"] for finding in report["findings"]]
        if any(summary.endswith(f"status {SKIPPED}") for summary in summaries):
            pytest.skip("the test skips itself")
        if any(summary.endswith(f"status {XFAILED}") for summary in summaries):
            pytest.xfail("the test calls pytest.xfail")
        if status == FAULT:
            fail_with_findings(report)

        coverage = report["coverage"]
        has_held = bool(coverage["holds"] and coverage["holds"]["sites_held"])
        gaps = [f"{option}, which its trials do not get (put it into PYTEST_ADDOPTS)" for option in own_options(self.config)]
        if status == INCONCLUSIVE:
            gaps += [row["what"] for row in coverage["unsettled"]] + report["notes"]
        if gaps or status == INCONCLUSIVE:
            message = f"no fault in {report['trials']} trials, but the search is partial. Not covered: {'; '.join(gaps)}"
            if complete or status == INCONCLUSIVE and not has_held:
                pytest.fail(message, pytrace=False)
            self.warn(PartialSearchWarning(message))
        elif not any(library["conflicts"] for library in coverage["libraries"]):
            self.warn(pytest.PytestWarning("nothing was forced, since no two threads of this test used the same data"))

    def reportinfo(self) -> tuple[os.PathLike[str] | str, int | None, str]:
        return self.test.reportinfo()


class ReplayTest(pytest.Item):
    def runtest(self) -> None:
        status, report = run_regtest("replay", [str(self.path)], self.config.invocation_params.dir)
        if status != CLEAN:
            fail_with_findings(report)
        for note in report["notes"]:
            self.warn(pytest.PytestWarning(note))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.path.name


class ReplayFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield ReplayTest.from_parent(self, name="replay")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--in-hunt", action="store_true", help="run tests that are marked `hunt` once, as a trial of a hunt does")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", 'hunt(time="30s", complete=False, options=[]): run this test under `regtest hunt`')


def pytest_ignore_collect(collection_path: Path) -> bool | None:
    """What hunts have just found becomes a test only once it has been moved, or is named."""
    return True if collection_path.name == FINDINGS_FOLDER else None


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> ReplayFile | None:
    if file_path.suffix == ".toml" and REPLAY_MARK.search(file_path.read_bytes()):
        return ReplayFile.from_parent(parent, path=file_path)
    return None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for index, item in enumerate(items):
        if item.get_closest_marker("hunt") and item.parent and not config.getoption("--in-hunt"):
            items[index] = HuntedTest.from_parent(item.parent, name=item.name, test=item)


def pytest_sessionstart(session: pytest.Session) -> None:
    """The hunt must see a failure, expected or not. `--runxfail` itself would switch `pytest.xfail` off too."""
    if session.config.getoption("--in-hunt"):
        session.config.option.runxfail = True


def pytest_runtest_setup(item: pytest.Item) -> None:
    """This comes after the test's own filters, and so outranks them."""
    if item.config.getoption("--in-hunt"):
        warnings.simplefilter("error", pytest.PytestUnhandledThreadExceptionWarning)


def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    if call.excinfo is not None and call.excinfo.errisinstance(pytest.xfail.Exception):
        item.config.stash[HAS_XFAILED] = True


def pytest_sessionfinish(session: pytest.Session) -> None:
    """A trial whose test gives up must neither pass nor look like a fault."""
    if not session.config.getoption("--in-hunt"):
        return
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.stash.get(HAS_XFAILED, False):
        session.exitstatus = XFAILED
    elif reporter and "skipped" in reporter.stats:
        session.exitstatus = SKIPPED
