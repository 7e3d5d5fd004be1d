"""The pytest plug-in: the mark `ranks`, its arguments, and the option --device.

Every run of pytest in the environment loads this file. So it imports no PyTorch, defines no
fixture, and uses only hooks that old versions of pytest have too. _pytest_ranks.py runs a test.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

_DEVICES = ("cpu", "virtual", "meta")
_KEYWORDS = ("device", "config", "strict", "ignore", "compare", "raises")
_SIZE = "world_size"

# The attribute of an exception that holds what pytest should show for it.
LONGREPR = "_rankwise_longrepr"


class PerRank(enum.Enum):
    """Stands for an argument of a test until each rank puts its own value in."""

    RANK = "rank"
    SIZE = _SIZE
    DEVICE = "device"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("rankwise").addoption(
        "--ranks-device",
        choices=_DEVICES,
        help="the device of the tests whose mark `ranks` names none. --device is short for it, "
        "unless a plug-in or a conftest.py has that option",
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(
    parser: pytest.Parser, args: list[str]
) -> Generator[None, Any, None]:
    """Adds --device only if it is given and has no owner, since a second definition is an error."""
    outcome = yield
    if outcome.excinfo is None and _has_device(args):
        _, unknown = parser.parse_known_and_unknown_args(args)
        if _has_device(unknown):
            parser.getgroup("rankwise").addoption("--device", dest="ranks_device", choices=_DEVICES)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"ranks(*sizes, {', '.join(f'{keyword}=...' for keyword in _KEYWORDS)}): run the test on "
        "that many ranks of Rankwise's simulator, once for each size. It may take rank, world_size "
        "and device.",
    )


def pytest_report_header(config: pytest.Config) -> list[str]:
    notice = 'rankwise: off, since the suite registers a mark `ranks` that does not say "Rankwise"'
    return [notice] if _has_other_owner(config) else []


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Makes one test for each size. A bad mark is left for the setup of its test to refuse."""
    cases: list[Any] = list(metafunc._calls) or [None]  # One for each set of parameters.
    sizes = [getattr(_mark_of(metafunc.definition, case), "args", ()) for case in cases]
    if any(map(_fault_in_sizes, sizes)) or _SIZE in getattr(cases[0], "params", ()):
        return
    if _SIZE not in metafunc.fixturenames:
        metafunc.fixturenames.append(_SIZE)
    made = []
    for case, own in zip(cases, sizes, strict=True):
        metafunc._calls = [case] if case else []
        metafunc.parametrize(_SIZE, own, ids=[f"{size}rank{'s' * (size > 1)}" for size in own])
        made += metafunc._calls
    metafunc._calls = made


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Runs before the fixtures are set up. The user's own `rank` or `device` goes before ours."""
    __tracebackhide__ = True
    if not isinstance(item, pytest.Function) or (mark := _mark_of(item)) is None:
        return
    _check(item, mark)
    fixtures = item._fixtureinfo.name2fixturedefs  # The parameters are among them.
    for each in PerRank:
        name = each.value
        is_given = name in (_parameters(item) if each is PerRank.SIZE else fixtures)
        if is_given or name not in item.fixturenames:
            continue
        item.funcargs[name] = each
        for fixture in item.fixturenames:
            if fixture in fixtures and name in fixtures[fixture][-1].argnames:
                _refuse(
                    item,
                    f"the fixture {fixture} runs before the ranks, and has no {name}; let it "
                    f"return a function that takes {name}, and call that in the test",
                )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    if not isinstance(item, pytest.Function) or (mark := _mark_of(item)) is None:
        yield
        return
    function = item.obj

    def on_ranks(*args: object, **kwargs: object) -> None:
        __tracebackhide__ = True
        item.obj = function
        _check(item, mark)  # A fixture may have added it.
        try:
            from ._pytest_ranks import run_on_ranks
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            _refuse(item, "it needs PyTorch: pip install torch")
        options = {"device": _default_device(item.config), **mark.kwargs}
        size = _parameters(item).get(_SIZE)
        for each in mark.args if size is None else [size]:
            run_on_ranks(item, args, kwargs, each, **options)

    vars(on_ranks).update(getattr(function, "__dict__", {}))  # It has unittest's decorations.
    item.obj = on_ranks
    yield
    item.obj = function


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    """The exception here is a copy without its frames, so the rank has described it for pytest."""
    report = (yield).get_result()
    longrepr = call.excinfo and vars(call.excinfo.value).get(LONGREPR)
    if longrepr and isinstance(longrepr, tuple) == isinstance(report.longrepr, tuple):
        report.longrepr = longrepr  # A tuple describes a skip.


def as_tuple(raises: Any) -> tuple[Any, ...]:
    return () if raises is None else raises if isinstance(raises, tuple) else (raises,)


def _has_other_owner(config: pytest.Config) -> bool:
    lines = [line for line in config.getini("markers") if re.match(r"ranks\s*([:(]|$)", line)]
    return any("rankwise" not in line.lower() for line in lines)


def _mark_of(test: pytest.Function, case: Any = None) -> pytest.Mark | None:
    """The mark of a pytest.param is the nearest, although pytest lists the function's first."""
    of_case = getattr(case or getattr(test, "callspec", None), "marks", [])
    marks = [mark for mark in of_case if mark.name == "ranks"] or list(test.iter_markers("ranks"))
    return marks[0] if marks and not _has_other_owner(test.config) else None


def _parameters(test: pytest.Function) -> dict[str, Any]:
    return test.callspec.params if hasattr(test, "callspec") else {}


def _has_device(arguments: list[str]) -> bool:
    return any(str(argument).partition("=")[0] == "--device" for argument in arguments)


def _default_device(config: pytest.Config) -> str | None:
    """Where --device has another owner, "cpu" and "meta" may mean PyTorch's devices."""
    chosen: str | None = config.getoption("ranks_device")
    return chosen or ("virtual" if config.getoption("--device", None) == "virtual" else None)


def _fault_in_sizes(sizes: tuple[object, ...]) -> str | None:
    for size in sizes:
        if type(size) is not int or size < 1:
            return f"it takes numbers of ranks from 1, as in ranks(2, 4), and not {size!r}"
    return None if sizes else "it needs the numbers of ranks, as in @pytest.mark.ranks(2, 4)"


def _check(test: pytest.Function, mark: pytest.Mark) -> None:
    __tracebackhide__ = True
    if fault := _fault_in_sizes(mark.args):
        _refuse(test, fault)
    if (size := _parameters(test).get(_SIZE, mark.args[0])) not in mark.args:
        _refuse(test, f"the parameter {_SIZE} is {size!r}, which is not among its numbers")
    for keyword in mark.kwargs:
        if keyword not in _KEYWORDS:
            _refuse(test, f"it has no argument {keyword}, but has {', '.join(_KEYWORDS)}")
    if (device := mark.kwargs.get("device", "cpu")) not in _DEVICES:
        _refuse(test, f'the device is "cpu", "virtual" or "meta", and not {device!r}')
    for kind in as_tuple(mark.kwargs.get("raises")):
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            _refuse(test, f"`raises` takes an exception's class or a tuple of them, not {kind!r}")
    if "subtests" in test.fixturenames:
        _refuse(test, "a rank cannot report subtests; use @pytest.mark.parametrize")


def _refuse(test: pytest.Function, reason: str) -> NoReturn:
    __tracebackhide__ = True
    raise pytest.fail.Exception(f"the mark `ranks` of {test.name}: {reason}", False) from None
