"""Two requests share a table that is built on first use. With --fixed, a lock guards it."""
import contextlib
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

guard = threading.Lock() if "--fixed" in sys.argv else contextlib.nullcontext()
settings: "dict[str, str] | None" = None


def setting(name: str) -> str:
    global settings
    with guard:
        if settings is None:
            settings = {}
            settings.update(json.loads('{"model": "small"}'))
    return settings[name]


def handle(request: int) -> str:
    time.sleep(0.02 * request)
    return setting("model")


with ThreadPoolExecutor(2) as pool:
    print(list(pool.map(handle, range(2))))
