"""The plugin as the wheel installs it. `scripts/test-wheel` runs these."""

import os
import shutil
import subprocess
from pathlib import Path

pytest_plugins = ["pytester"]

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_a_marked_test_fails_with_the_cause_and_its_replay_guards_the_fix(pytester):
    source = (EXAMPLES / "test_settings.py").read_text().replace('time="1min"', 'time="4min"')
    test = pytester.makepyfile(test_settings=source)
    result = pytester.runpytest_subprocess("--strict-markers")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["cause: *`settings` (setting, test_settings.py:*", "replay: *regtest-findings*"])
    pytester.runpytest_subprocess("--in-hunt").assert_outcomes(passed=1)

    (pytester.path / "regtest-findings").rename(pytester.path / "races")
    pytester.runpytest_subprocess("races").assert_outcomes(failed=1)
    test.write_text(source.replace("contextlib.nullcontext()", "threading.Lock()").replace("contextlib", "threading"))
    pytester.runpytest_subprocess("races").assert_outcomes(passed=1)


def test_what_was_not_searched_is_no_pass(pytester):
    pytester.makepyfile("""
        import pytest

        @pytest.mark.hunt(time="1s")
        def test_skips():
            pytest.skip("no GPU")

        @pytest.mark.skip
        @pytest.mark.hunt
        def test_marked_to_skip(): pass

        @pytest.mark.hunt(time="1ms")
        def test_no_time(): pass

        @pytest.mark.hunt(time="soon")
        def test_bad_time(): pass

        @pytest.mark.hunt(time="2min")
        @pytest.mark.parametrize("text", ["a b::c"])
        def test_one_thread(text): pass
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, skipped=2, failed=2)
    result.stdout.fnmatch_lines(["*the search is partial*", "*write a time such as*", "*nothing was forced*"])


def test_no_mark_or_option_hides_a_failure(pytester):
    pytester.makeconftest("def pytest_addoption(parser): parser.addoption('--workers')")
    pytester.makepyfile("""
        import threading
        import pytest

        pytestmark = pytest.mark.hunt(time="2s", options=["--trials", "2"])

        @pytest.mark.filterwarnings("ignore")
        def test_thread_raises():
            thread = threading.Thread(target=lambda: 1 / 0)
            thread.start()
            thread.join()

        @pytest.mark.xfail(strict=True)
        def test_expected(): assert False

        @pytest.mark.hunt(time="2s", options=["--trials", "2", "--trace", "/dev/full"])
        def test_report_is_not_saved(): assert False

        def test_gives_up(): pytest.xfail("later")

        @pytest.mark.hunt(time="2min", complete=True)
        def test_would_get_an_option(): pass
    """)
    result = pytester.runpytest_subprocess("--workers=2")
    result.assert_outcomes(failed=3, xfailed=2)
    result.stdout.fnmatch_lines(["*exited with status 1*", "*--workers, which its trials do not get*"])


def test_only_replay_files_are_collected_and_a_damaged_one_fails(pytester):
    subprocess.run(["cc", "-g", "-pthread", EXAMPLES / "late_thread.c", "-o", "app"], check=True)
    assert subprocess.run(["regtest", "hunt", "--time", "2min", "--", "./app"], check=False).returncode == 1
    pytester.makepyprojecttoml("[project]")
    assert pytester.runpytest_subprocess().parseoutcomes() == {}

    shutil.copytree("regtest-findings", "races")
    (file,) = Path("races").glob("*.toml")
    file.with_name("cut.toml").write_text(file.read_text().partition("[replay]")[0])
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines_random(["cause: *`ready`*", "*a scenario with no schedule*"])
    os.remove("app")
    pytester.runpytest_subprocess(file).assert_outcomes(failed=1)
