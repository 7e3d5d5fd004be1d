"""Runs one test on simulated ranks, and tells pytest what they have seen.

Only the pytest plug-in uses it, and only for a test that has the mark `ranks`.
"""

import contextlib
import inspect
import io
import logging
import os
import pickle
import re
import sys
import tempfile
import threading
import traceback
import unittest
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch

from . import DeadlockError, Error, MismatchError, PeerError, TrainingWarning, _core
from ._pytest_plugin import LONGREPR, PerRank, as_tuple
from .torch._sim._simulation import Simulation, as_rank_main
from .torch._util._site import origin

# These end a test without failing it.
_SKIPS = (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest)
_ASSERTIONS = (AssertionError, pytest.fail.Exception)


@dataclass
class _Report:
    """What one rank has to tell pytest."""

    rank: int
    longrepr: Any = None  # pytest's description of the rank's exception, with the frames' source.
    log: str = ""
    warned: list[tuple[str, type[Warning], str, int]] = field(default_factory=list)
    properties: list[tuple[str, object]] = field(default_factory=list)


def run_on_ranks(
    item: pytest.Function,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    size: int,
    raises: Any = None,
    config: Any = None,
    **options: Any,
) -> None:
    __tracebackhide__ = True
    findings: list[str] = []
    try:
        simulation = Simulation(
            size,
            config,
            **options,
            label=True,
            on_warning=findings.append,
            ignore_option="the mark's ignore=[...]",
        )
    except Error as refusal:
        vars(refusal)[LONGREPR] = _message_only(item, refusal)
        raise
    if "request" in kwargs and item.config.pluginmanager.has_plugin("tmpdir"):
        item._request.getfixturevalue("tmp_path")  # Or each rank that asks would make its own.

    def test(rank: int) -> None:
        device = torch.device("cpu")
        if simulation.device != "cpu":
            torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
        own = {PerRank.RANK: rank, PerRank.SIZE: size, PerRank.DEVICE: device}
        given = {name: own[v] if type(v) is PerRank else v for name, v in kwargs.items()}
        _run_in_rank(item, lambda: item.obj(*args, **given), _Report(rank), descriptor)

    error: BaseException | None = None
    with tempfile.NamedTemporaryFile(prefix="rankwise-") as file:
        # The simulator takes a write-only file for a log, and keeps its further runs out of it.
        descriptor = os.open(file.name, os.O_WRONLY | os.O_APPEND)
        try:
            simulation.run(as_rank_main(test, _place_of(item)))
        except KeyboardInterrupt:
            raise
        except BaseException as raised:
            error = raised
        finally:
            os.close(descriptor)
        reports = sorted(_read_reports(file.read()), key=lambda report: report.rank)

    xfails = [mark.kwargs.get("raises") for mark in item.iter_markers("xfail")]
    expected = [as_tuple(each) for each in (raises, *xfails)]
    failures = _own_failures(simulation, error, any(PeerError in each for each in expected))
    errors = [each for each in (error, *failures.values()) if each is not None]
    error = max(errors, key=lambda each: _severity(each, expected), default=None)
    if error is not None:
        _describe(item, error, failures, reports, size)
    _pass_on(item, reports)
    for finding in findings:
        _warn(item, finding, has_failed=error is not None)
    with pytest.raises(raises) if raises else contextlib.nullcontext():
        if error is not None:
            raise error


def _run_in_rank(
    item: pytest.Function, test: Callable[[], object], report: _Report, descriptor: int
) -> None:
    __tracebackhide__ = True
    known = len(item.user_properties)
    if item.config.getoption("capture", None) in ("fd", "sys"):
        sys.breakpointhook = _refuse_breakpoint

    def call() -> None:
        with (
            _own_capture(item),
            _recording_log(report),
            _recording_warnings(item, report),
            _warning_of_unhandled_exceptions(item),
            _own_cleanups(item),
        ):
            result = test()
        if inspect.iscoroutine(result):
            result.close()
            pytest.fail("a test with the mark `ranks` cannot be async", pytrace=False)
        if result is not None:
            pytest.fail(f"the test returns {result!r}, which nothing checks", pytrace=False)

    outcome = pytest.CallInfo.from_call(call, "call", reraise=KeyboardInterrupt)
    error = outcome.excinfo.value if outcome.excinfo else None
    if isinstance(error, Error) and not item.config.getoption("fulltrace"):
        _end_at_the_call(error)
    if error is not None and not isinstance(error, PeerError):
        report.longrepr = pytest.TestReport.from_item_and_call(item, outcome).longrepr
    for name, value in item.user_properties[known:]:  # Not every value can be pickled.
        report.properties.append((name, value if type(value) in (bool, int, float) else str(value)))
    os.write(descriptor, pickle.dumps(report))
    if isinstance(error, SystemExit) and not error.code:  # The simulator takes it for a success.
        pytest.fail(repr(error))
    if error is not None:
        raise error


def _refuse_breakpoint(*args: object, **kwargs: object) -> None:
    __tracebackhide__ = True
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        pytest.fail("breakpoint() on a rank needs the terminal: pass -s to pytest")


@contextlib.contextmanager
def _own_cleanups(item: pytest.Function) -> Iterator[None]:
    """Runs the cleanups that the body adds, of which pytest's process never learns."""
    with contextlib.ExitStack() as stack:
        vars(item)["addfinalizer"] = stack.callback
        if isinstance(item.instance, unittest.TestCase):
            # Without an outcome, a subTest raises its failure.
            vars(item.instance).update(addCleanup=stack.callback, _outcome=None)
        yield


@contextlib.contextmanager
def _warning_of_unhandled_exceptions(item: pytest.Function) -> Iterator[None]:
    """Gives the warnings that pytest gives for an exception in a thread or in a __del__."""
    caught: list[Warning] = []

    def hook(kind: type[Warning], title: str) -> Callable[[Any], None]:
        def note(event: Any) -> None:
            lines = traceback.format_exception(event.exc_type, event.exc_value, event.exc_traceback)
            caught.append(kind(f"{title}\n{''.join(lines)}"))

        return note

    threading.excepthook = hook(pytest.PytestUnhandledThreadExceptionWarning, "Exception in thread")
    sys.unraisablehook = hook(pytest.PytestUnraisableExceptionWarning, "Exception ignored")
    try:
        yield
        vars(threading)["_shutdown"]()  # The rank would wait for its threads anyway, but too late.
    finally:
        for warning in caught:
            if "PeerError: " not in str(warning):
                warnings.warn_explicit(warning, type(warning), *_place_of(item))


def _end_at_the_call(error: Error) -> None:
    """Drops the frames of PyTorch and Rankwise that lie below the program's last one."""
    entry, last = error.__traceback__, None
    while entry is not None:
        if origin(entry.tb_frame.f_code.co_filename) in ("user", "package"):
            last = entry
        entry = entry.tb_next
    if last is not None:
        last.tb_next = None


@contextlib.contextmanager
def _own_capture(item: pytest.Function) -> Iterator[None]:
    """Starts capsys and its relatives anew, since the rank has standard streams of its own."""
    with contextlib.ExitStack() as stack:
        for fixture in item.funcargs.values():
            if issubclass(type(fixture), pytest.CaptureFixture):
                capture: Any = fixture
                capture._capture = None
                capture._start()
                stack.callback(capture.close)
        yield


@contextlib.contextmanager
def _recording_log(report: _Report) -> Iterator[None]:
    handler = logging.StreamHandler(text := io.StringIO())
    handler.setFormatter(logging.Formatter("%(levelname)-8s %(name)s:%(lineno)d %(message)s"))
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        report.log = text.getvalue()


@contextlib.contextmanager
def _recording_warnings(item: pytest.Function, report: _Report) -> Iterator[None]:
    if "recwarn" in item.fixturenames:  # It records them itself.
        yield
        return
    with warnings.catch_warnings(record=True) as caught:
        try:
            yield
        finally:
            for each in caught:  # pytest's process may not know the warning's own class.
                kind = next(c for c in each.category.__mro__ if c.__module__ == "builtins")
                name = "" if kind is each.category else f"{each.category.__name__}: "
                report.warned.append((f"{name}{each.message}", kind, each.filename, each.lineno))


def _read_reports(data: bytes) -> Iterator[_Report]:
    stream = io.BytesIO(data)
    while stream.tell() < len(data):
        yield pickle.load(stream)


def _own_failures(
    simulation: Simulation, first: BaseException | None, expects_death: bool
) -> dict[int, BaseException]:
    """Returns the error of each rank that has failed by itself, and not for another's sake."""
    causes = "PeerError" + (f"|{type(first).__name__}" if isinstance(first, Error) else "")
    failures = {}
    for rank, error in sorted(simulation.failures.items()):
        if error.__cause__ is None:  # It has no traceback, since the rank's process has died.
            failures[rank] = error if expects_death else pytest.fail.Exception(str(error))
            continue
        # PyTorch passes some errors on as the text or the cause of its own.
        text = str(error.__cause__ if isinstance(error, RuntimeError) else error)
        follows = not isinstance(error, _ASSERTIONS) and re.search(f"({causes}): ", text)
        if not (follows or isinstance(error, _SKIPS)):
            failures[rank] = error
    return failures


def _severity(error: BaseException, expected: list[tuple[Any, ...]]) -> int:
    """A skip is the lowest, then what `raises` or `xfail` expects, and then any other error."""
    if isinstance(error, _SKIPS):
        return -1
    for index, kinds in enumerate(expected):
        if any(isinstance(error, k) if isinstance(k, type) else k.matches(error) for k in kinds):
            return index
    return len(expected)


def _describe(
    item: pytest.Function,
    error: BaseException,
    failures: dict[int, BaseException],
    reports: list[_Report],
    size: int,
) -> None:
    """Attaches what pytest should show to the exception with which the test ends."""
    rank = _rank_of(error)
    longrepr = next((report.longrepr for report in reports if report.rank == rank), None)
    # These two get a part of their message only after the ranks have ended.
    if longrepr is None or isinstance(error, DeadlockError | MismatchError):
        if rank is None or isinstance(error, Error):  # Or else pytest shows the rank's traceback.
            vars(error)[LONGREPR] = _message_only(item, error)
        return
    if hasattr(longrepr, "addsection"):
        others: dict[str, list[int]] = {}
        for other, failure in failures.items():
            if other != rank:
                line = traceback.format_exception_only(failure)[0].partition("\n")[0]
                others.setdefault(line, []).append(other)
        lines = [f"{_core.name_ranks(ranks)} failed too: {why}" for why, ranks in others.items()]
        longrepr.addsection(f"raised on rank {rank} of {size}", "\n".join(lines))
        if longrepr.reprcrash is not None:
            longrepr.reprcrash.message = f"rank {rank}: {longrepr.reprcrash.message}"
    vars(error)[LONGREPR] = longrepr


def _rank_of(error: BaseException | None) -> int | None:
    """The simulator adds this note to an exception that is one rank's own."""
    notes = getattr(error, "__notes__", None) or [""]
    found = re.fullmatch(r"It was raised on rank (\d+)\.", notes[-1])
    return int(found[1]) if found else None


def _message_only(item: pytest.Function, error: BaseException) -> Any:
    """The message of a world's error names the lines, and its traceback is the simulator's."""
    with pytest.raises(BaseException) as raised:  # pytest describes only what has a traceback.
        raise error
    longrepr = raised.getrepr(style="no", chain=False)
    if longrepr.reprcrash is not None:
        longrepr.reprcrash.path, longrepr.reprcrash.lineno = _place_of(item)
    return longrepr


def _place_of(item: pytest.Function) -> tuple[str, int]:
    path, line, _ = item.reportinfo()
    return os.fspath(path), (line or 0) + 1


def _pass_on(item: pytest.Function, reports: list[_Report]) -> None:
    """Gives pytest the ranks' properties, logs and warnings."""
    item.user_properties += dict.fromkeys(each for report in reports for each in report.properties)
    for report in reports:
        item.add_report_section("call", f"log of rank {report.rank} in", report.log.rstrip())
    for warning in dict.fromkeys(each for report in reports for each in report.warned):
        warnings.showwarning(*warning)  # The rank has applied the filters.


def _warn(item: pytest.Function, finding: str, has_failed: bool) -> None:
    """A filter may make the warning an error, which must not take the place of a failure."""
    __tracebackhide__ = True
    warn = warnings.showwarning if has_failed else warnings.warn_explicit
    try:
        warn(finding, TrainingWarning, *_place_of(item))
    except TrainingWarning as error:
        vars(error)[LONGREPR] = _message_only(item, error)
        raise
