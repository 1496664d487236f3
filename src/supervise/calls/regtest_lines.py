"""Tells regtest where each thread is in Python code, and which variables it uses there.

A *point* is where this interpreter could switch threads. There a thread makes a system call that
lets the GIL go, and in which regtest may hold it. Nothing is followed until a thread is started.
"""
from __future__ import annotations

import _thread
import atexit
import os
import sys
from time import monotonic

# The program must find unimported whatever it would have, since an import is work that can race.
imported_before = set(sys.modules)
import dis

for module_name in set(sys.modules) - imported_before:
    del sys.modules[module_name]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType
    from typing import Any, Callable, ClassVar

PREFIX = "/dev/null/regtest\n"
MARK = 0x7E57 << 16
IN_A_PACKAGE = "site-packages/"
LONGEST_TEXT = 200
# regtest hears of this many of a thread's visits to a point that the schedule names.
MOST_WATCHED_VISITS = 64
# Tracing makes code a hundred times slower. A thread is followed for this many instructions in each function.
BUDGET, BUDGET_IN_A_PACKAGE = 30_000, 10_000
# The interpreter could switch threads inside a trace function, where the program could not have been
# interrupted. So it is told to wait for long, and threads let go by themselves at the usual interval.
FORCED_INTERVAL, USUAL_INTERVAL = 0.1, 0.005

# These do nothing that another thread could tell, so a point is put off until after them.
PRIVATE = (
    "NOP", "NOT_TAKEN", "CACHE", "RESUME", "EXTENDED_ARG", "POP_", "PUSH_", "DUP_", "ROT_", "COPY", "SWAP", "JUMP",
    "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "STORE_FAST", "PRECALL", "KW_NAMES", "BUILD_", "END_", "RETURN_",
)  # fmt: skip
CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX", "CALL_METHOD", "CALL_METHOD_KW")
LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")
STORES = tuple(f"{deed}_{place}" for deed in ("STORE", "DELETE") for place in ("GLOBAL", "NAME", "DEREF", "ATTR"))
# How far below the top of the stack each has its container.
ITEM_STORES = {"STORE_SUBSCR": 2, "DELETE_SUBSCR": 2, "STORE_SLICE": 3}
ROTATIONS = {"ROT_TWO": 2, "ROT_THREE": 3, "ROT_FOUR": 4}
CHANGING_METHODS = (
    "add", "append", "appendleft", "clear", "discard", "extend", "insert", "move_to_end", "pop", "popitem", "popleft",
    "remove", "reverse", "setdefault", "sort", "update",
)  # fmt: skip

MODE, visits_field, *watched_fields = os.environ.get("REGTEST_PYTHON", "hold\n0").split("\n")
MOST_VISITS = int(visits_field)
WATCHED = set(zip(watched_fields[::2], watched_fields[1::2]))
IS_RECORDING = MODE != "hold"
START_FOLDER = os.getcwd()
STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
# Another library may replace these, as gevent does.
set_trace, set_interval = sys.settrace, sys.setswitchinterval
open_file, access, get_priority = open, os.access, os.getpriority


def message(*fields: object) -> bytes:
    return (PREFIX + "\n".join(str(field).replace("\n", " ") for field in fields)).encode(errors="replace")


def send(text: bytes) -> None:
    """Lets the GIL go meanwhile."""
    access(text, os.F_OK)


def send_with_gil(text: bytes) -> None:
    address = id(text) + bytes.__basicsize__ - 1
    low = address & 0xFFFFFFFF
    try:
        get_priority(MARK | address >> 32, low - (low >> 31 << 32))
    except OSError:
        pass


def has_packages(folder: str) -> bool:
    """Whether pip has installed into it."""
    if os.path.basename(folder) in ("site-packages", "dist-packages"):
        return True
    return os.path.isdir(folder) and any(name.endswith(".dist-info") for name in os.listdir(folder))


class Source:
    """A file of Python. Its name is the same on another machine."""

    known: ClassVar[dict[str, Source | None]] = {}

    def __init__(self, path: str) -> None:
        self.path = path
        self.lines: list[str] | None = None
        folders = (os.path.abspath(entry) for entry in sys.path[1:] if isinstance(entry, str))
        root = max((folder for folder in folders if path.startswith(folder + "/") and has_packages(folder)), default=None)
        self.is_package = root is not None
        if root is not None:
            self.name = IN_A_PACKAGE + os.path.relpath(path, root)
        else:
            self.name = os.path.relpath(path, START_FOLDER) if path.startswith(START_FOLDER + "/") else path

    @classmethod
    def of(cls, frame: FrameType) -> Source | None:
        """None for the standard library, and for the code that it generates."""
        file = frame.f_code.co_filename
        if file.startswith("<"):
            home, module = (str(frame.f_globals.get(name, "")) for name in ("__file__", "__name__"))
            if file.startswith("<frozen ") or module.startswith("namedtuple_"):
                return None
            # Generated code, such as a dataclass's methods, is a part of the module that it runs in.
            file = file if home == file else os.path.join(home, file)
        if file not in cls.known:
            source = cls(os.path.normpath(os.path.join(START_FOLDER, file)))
            is_left_out = file == __file__ or file.startswith(STANDARD_LIBRARY) and not source.is_package
            cls.known[file] = None if is_left_out else source
        return cls.known[file]

    def text(self, number: int) -> str:
        if self.lines is None:
            try:
                with open_file(self.path, "rb") as file:
                    self.lines = [line.decode(errors="replace").lstrip("\ufeff") for line in file.read().splitlines()]
            except OSError:
                self.lines = []
        if not 0 < number <= len(self.lines):
            return f"line {number}"
        return " ".join(self.lines[number - 1].split())[:LONGEST_TEXT]


class Stack:
    """Follows which variable each value on the interpreter's stack came from, in straight-line code."""

    def __init__(self) -> None:
        # Each is a variable's name, with that of the one whose attribute it is.
        self.values: list[tuple[str | None, str | None]] = []

    def peek(self, depth: int) -> tuple[str | None, str | None]:
        return self.values[-depth] if 0 < depth <= len(self.values) else (None, None)

    def run(self, instruction: dis.Instruction) -> tuple[str, str | None]:
        """Gives what the instruction does, and to which variable if any."""
        name, values = instruction.opname, self.values
        growth = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        if name in LOADS:
            is_attribute = name in ("LOAD_ATTR", "LOAD_METHOD")
            value = (instruction.argval, values.pop()[0] if is_attribute and values else None)
            values += [value] * (growth + is_attribute)
            return "read", instruction.argval
        changed = instruction.argval if name in STORES else self.peek(ITEM_STORES.get(name, 0))[0]
        depth = ROTATIONS.get(name, instruction.arg or 0)
        if name in ROTATIONS and depth <= len(values):
            values.insert(len(values) - depth, values.pop())
        elif name == "SWAP" and depth <= len(values):
            values[-1], values[-depth] = values[-depth], values[-1]
        elif growth < 0:
            del values[growth:]
        values += [(None, None)] * growth
        if name in CALLS and values:
            (method, owner), values[-1] = values[-1], (None, None)
            changed = owner if method in CHANGING_METHODS else None
        return "write", changed


class Step:
    """One instruction."""

    def __init__(self, instruction: dis.Instruction) -> None:
        self.is_call = instruction.opname in CALLS
        is_jump = instruction.opcode in dis.hasjrel + dis.hasjabs and "NO_INTERRUPT" not in instruction.opname
        self.loop_start: int | None = instruction.argval if is_jump and instruction.argval <= instruction.offset else None
        # The messages for a point just before it, and for what it does.
        self.point: bytes | None = None
        self.access: bytes | None = None
        self.is_always_point = False
        self.is_watched = False


def steps_of(code: CodeType, source: Source) -> dict[int, Step]:
    """By offset. Since 3.10, threads switch only at calls and at the ends of loops, unless there is no GIL."""
    switches_anywhere = sys.version_info < (3, 10) or not getattr(sys, "_is_gil_enabled", lambda: True)()
    function = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    starts = dict(dis.findlinestarts(code))
    steps: dict[int, Step] = {}
    counts: dict[str, int] = {}
    stack, line, line_of_last_access = Stack(), code.co_firstlineno, 0
    prefix = None
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        if instruction.opname == "EXTENDED_ARG":
            prefix = instruction.offset if prefix is None else prefix
            continue
        step = steps[instruction.offset] = Step(instruction)
        if prefix is not None and sys.version_info < (3, 12):
            # The trace function is called for the prefix alone.
            steps[prefix] = step
        prefix = None
        deed, variable = stack.run(instruction)
        if instruction.opname.startswith(PRIVATE):
            continue
        text = source.text(line)
        counts[text] = counts.get(text, 0) + 1
        place = (source.name, line, function, counts[text], text)
        step.point, step.is_watched = message("point", *place), (source.name, text) in WATCHED
        if variable is not None or instruction.opname in ITEM_STORES:
            step.is_always_point = switches_anywhere and (deed == "write" or line != line_of_last_access)
            line_of_last_access = line
        if variable is not None and IS_RECORDING:
            step.access = message(deed, variable, *place)
    return steps


class Function:
    """Follows one thread through one function."""

    all_steps: ClassVar[dict[int, dict[int, Step]]] = {}

    def __init__(self, thread: Thread, code: CodeType, source: Source) -> None:
        if id(code) not in self.all_steps:
            self.all_steps[id(code)] = steps_of(code, source)
            hooks.prepare(code)
        self.thread, self.source, self.steps = thread, source, self.all_steps[id(code)]
        self.budget = BUDGET_IN_A_PACKAGE if source.is_package else BUDGET
        self.visits: dict[int, int] = {}
        self.loop_start: int | None = None

    def on_instruction(self, offset: int) -> None:
        if offset not in self.steps:
            return
        # In free-threaded 3.13, `get` waits for its own lock when another thread made the value.
        thread, step = self.thread, self.steps[offset]
        thread.may_switch |= offset == self.loop_start
        self.loop_start = step.loop_start
        self.budget -= 1
        if step.point is not None and (thread.may_switch or step.is_always_point):
            visits = self.visits[offset] = self.visits.get(offset, 0) + 1
            thread.is_recorded = visits <= (MOST_WATCHED_VISITS if step.is_watched else MOST_VISITS)
            thread.pass_point(step.point if thread.is_recorded else None)
        if step.access is not None and thread.is_recorded:
            send_with_gil(step.access)
        thread.may_switch |= step.is_call
        if self.budget == 0:
            send_with_gil(message("busy", self.source.name))
            thread.may_switch = True

    def on_leaving(self) -> None:
        # So it is when the package is not followed, and its caller must have the same points either way.
        self.thread.may_switch |= self.source.is_package


class Thread:
    """Follows one thread."""

    # Their addresses must not be used again.
    seen_code: ClassVar[list[CodeType]] = []

    def __init__(self) -> None:
        self.functions: dict[int, Function | None] = {}
        # A point has come since the last instruction that another thread could tell.
        self.may_switch = True
        # regtest has heard of its last point.
        self.is_recorded = False
        self.let_go_at = monotonic()

    def pass_point(self, text: bytes | None) -> None:
        self.may_switch = False
        if text is not None or monotonic() - self.let_go_at > USUAL_INTERVAL:
            send(text or message("pause"))
            self.let_go_at = monotonic()

    def function_of(self, frame: FrameType) -> Function | None:
        code = frame.f_code
        if id(code) not in self.functions:
            self.seen_code.append(code)
            source = Source.of(frame)
            if source is not None and source.is_package and not is_package_followed(source, code):
                source = None
            self.functions[id(code)] = None if source is None else Function(self, code, source)
        return self.functions[id(code)]

    def on_call(self, frame: FrameType) -> Function | None:
        function = self.function_of(frame)
        self.pass_point(None)
        self.may_switch = True
        return function


def is_package_followed(source: Source, code: CodeType) -> bool:
    if any(source.name == file for file, _ in WATCHED):
        return True
    if MODE == "record":
        send(message("package"))
    # A module's body runs under the lock of its import.
    return MODE == "record-packages" and code.co_name != "<module>"


class Tracing:
    """The hooks of Python up to 3.11, where a thread has one trace function."""

    def __init__(self) -> None:
        self.threads = _thread._local()
        sys.settrace = self.replace

    def prepare(self, code: CodeType) -> None:
        """Each frame asks for its own events."""

    def follow(self, frame: FrameType | None) -> bool:
        """Begins with the frames from this one outwards. Says whether it could."""
        if sys.gettrace() is None:
            self.threads.own = Thread()
            set_trace(self.on_call)
            while frame is not None:
                self.on_call(frame)
                frame = frame.f_back
        return sys.gettrace() == self.on_call

    def stop(self) -> None:
        set_trace(None)

    def replace(self, function: Any) -> None:
        if sys.gettrace() == self.on_call:
            send(message("replaced"))
        set_trace(function)

    def on_call(self, frame: FrameType, *_: object) -> None:
        function = self.threads.own.on_call(frame)
        if function is not None and function.budget > 0:
            frame.f_trace = self.on_event
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
        self.refresh_variables(frame)

    def on_event(self, frame: FrameType, event: str, _: object) -> None:
        function = self.threads.own.function_of(frame)
        if event != "opcode":
            function.on_leaving()
        elif function.budget > 0:
            function.on_instruction(frame.f_lasti)
        else:
            frame.f_trace_opcodes = False
        self.refresh_variables(frame)

    def refresh_variables(self, frame: FrameType) -> None:
        """Before 3.11, a copy of the frame's variables is written back after each trace function.
        Another thread may have changed a closure's meanwhile."""
        if sys.version_info < (3, 11):
            _ = frame.f_locals


class Monitoring:
    """The hooks of Python from 3.12 on. A trace function for instructions can crash that version."""

    TOOL = 4

    def __init__(self) -> None:
        self.threads = _thread._local()
        self.api: Any = vars(sys)["monitoring"]
        self.is_on = False

    def prepare(self, code: CodeType) -> None:
        events = self.api.events
        self.api.set_local_events(self.TOOL, code, events.INSTRUCTION | events.PY_RETURN | events.PY_YIELD)

    def follow(self, frame: FrameType | None) -> bool:
        if not self.is_on:
            if self.api.get_tool(self.TOOL) is not None:
                return False
            self.start()
        while frame is not None:
            self.thread().function_of(frame)
            frame = frame.f_back
        return True

    def start(self) -> None:
        events, self.is_on = self.api.events, True
        self.api.use_tool_id(self.TOOL, "regtest")
        self.api.register_callback(self.TOOL, events.INSTRUCTION, self.on_instruction)
        for event in (events.PY_START, events.PY_RESUME):
            self.api.register_callback(self.TOOL, event, self.on_call)
        for event in (events.PY_RETURN, events.PY_YIELD, events.PY_UNWIND):
            self.api.register_callback(self.TOOL, event, self.on_leaving)
        self.api.set_events(self.TOOL, events.PY_START | events.PY_RESUME | events.PY_UNWIND)

    def stop(self) -> None:
        if self.is_on:
            self.api.set_events(self.TOOL, 0)
            for event in (self.api.events.INSTRUCTION, self.api.events.PY_RETURN, self.api.events.PY_YIELD):
                self.api.register_callback(self.TOOL, event, None)

    def thread(self) -> Thread:
        if not hasattr(self.threads, "own"):
            self.threads.own = Thread()
        thread: Thread = self.threads.own
        return thread

    def on_call(self, *_: object) -> None:
        self.thread().on_call(sys._getframe(1))

    def on_leaving(self, code: CodeType, *_: object) -> None:
        function = self.thread().functions.get(id(code))
        if function is not None:
            function.on_leaving()

    def on_instruction(self, code: CodeType, offset: int) -> object:
        thread = self.thread()
        function = thread.functions.get(id(code)) or thread.function_of(sys._getframe(1))
        if function is None or function.budget <= 0:
            return self.api.DISABLE
        function.on_instruction(offset)
        return None


hooks = Monitoring() if sys.version_info >= (3, 12) else Tracing()


def follow_this_thread() -> None:
    sys.setswitchinterval = lambda _: None
    set_interval(FORCED_INTERVAL)
    send(message("followed" if hooks.follow(sys._getframe(1)) else "replaced"))


def report_joins() -> None:
    """What comes after a join is no conflict, and would otherwise take a run each to show that."""
    kind = getattr(sys.modules.get("threading"), "Thread", None)
    if kind is None or not IS_RECORDING or kind.join.__module__ == __name__:
        return
    plain_join = kind.join

    def join(self: Any, timeout: float | None = None) -> None:
        plain_join(self, timeout)
        if timeout is None:
            send_with_gil(message("joined", self.ident))

    kind.join = join


def starting_followed(start: Callable[..., Any]) -> Callable[..., Any]:
    def start_thread(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        def run(*arguments: Any, **options: Any) -> Any:
            follow_this_thread()
            return function(*arguments, **options)

        follow_this_thread()
        report_joins()
        return start(run, *arguments, **options)

    return start_thread


def install() -> None:
    threading = sys.modules.get("threading")
    for name in ("start_new_thread", "start_joinable_thread"):
        if hasattr(_thread, name):
            setattr(_thread, name, starting_followed(getattr(_thread, name)))
            # A .pth file may have imported it already.
            if hasattr(threading, "_" + name):
                setattr(threading, "_" + name, getattr(_thread, name))
    # This module's variables go away as Python ends.
    atexit.register(hooks.stop)
