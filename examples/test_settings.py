"""A test that passes in a loop, and fails under a hunt. A `threading.Lock()` as the guard mends it."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

settings = None
guard = contextlib.nullcontext()


def read_settings():
    return {"device": "gpu"}


def setting(name):
    global settings
    with guard:
        if settings is None:
            settings = {}
            settings.update(read_settings())
    return settings[name]


@pytest.mark.hunt(time="1min")
def test_two_threads_read_the_settings():
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(setting, "device")
        second = pool.submit(lambda: time.sleep(0.05) or setting("device"))
        assert first.result() == second.result() == "gpu"
