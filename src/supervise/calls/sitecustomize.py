"""Python imports this as it starts. It must be harmless in any version."""
import os
import sys

if sys.version_info >= (3, 8) and sys.implementation.name == "cpython":
    import regtest_lines

    regtest_lines.install()

# The program gets the search path and the sitecustomize that it would have had.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
ours = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", ours)
