"""The pytest plug-in: the mark `ranks`, its arguments, and the option --device.

Every run of pytest in the environment loads this file. So it imports no PyTorch, defines no
fixture, and uses only hooks that old versions of pytest have too. _pytest_ranks.py runs a test.
"""

from __future__ import annotations

import enum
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
        "that many simulated ranks, once for each size. It may take rank, world_size and device.",
    )


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """Makes one test for each size. The user's own `rank` or `device` goes before ours."""
    test = metafunc.definition
    if (mark := test.get_closest_marker("ranks")) is None:
        return
    _check(test, mark)
    fixtures = metafunc._arg2fixturedefs  # The parameters are among them by now.
    ours = [each for each in PerRank if each.value in metafunc.fixturenames]
    ours = [each for each in ours if each.value not in fixtures]
    for name, definitions in fixtures.items():
        for each in ours:
            if each.value in definitions[-1].argnames:
                _refuse(test, f"the fixture {name} runs before the ranks, and has no {each.value}")
    if _SIZE not in metafunc.fixturenames:
        metafunc.fixturenames.append(_SIZE)
    metafunc.parametrize(
        [_SIZE, *(each.value for each in ours)],
        [(size, *ours) for size in mark.args],
        ids=[f"{size}rank{'s' * (size > 1)}" for size in mark.args],
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    if not isinstance(item, pytest.Function) or (mark := item.get_closest_marker("ranks")) is None:
        yield
        return
    function = item.obj

    def on_ranks(*args: object, **kwargs: object) -> None:
        __tracebackhide__ = True
        item.obj = function
        _check(item, mark)
        try:
            from ._pytest_ranks import run_on_ranks
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            _refuse(item, "it needs PyTorch: pip install torch")
        options = {"device": _default_device(item.config), **mark.kwargs}
        # A unittest.TestCase has no parameters, and the mark of a pytest.param comes too late.
        size: Any = item.callspec.params.get(_SIZE) if hasattr(item, "callspec") else None
        for each in [size] if size in mark.args else mark.args:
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


def _has_device(arguments: list[str]) -> bool:
    return any(str(argument).partition("=")[0] == "--device" for argument in arguments)


def _default_device(config: pytest.Config) -> str | None:
    """Where --device has another owner, "cpu" and "meta" may mean PyTorch's devices."""
    chosen: str | None = config.getoption("ranks_device")
    return chosen or ("virtual" if config.getoption("--device", None) == "virtual" else None)


def _check(test: pytest.Function, mark: pytest.Mark) -> None:
    __tracebackhide__ = True
    if not mark.args:
        _refuse(test, "it needs the numbers of ranks, as in @pytest.mark.ranks(2, 4)")
    for size in mark.args:
        if type(size) is not int or size < 1:
            _refuse(test, f"it takes numbers of ranks from 1, as in ranks(2, 4), and not {size!r}")
    for keyword in mark.kwargs:
        if keyword not in _KEYWORDS:
            _refuse(test, f"it has no argument {keyword}, but has {', '.join(_KEYWORDS)}")
    if (device := mark.kwargs.get("device", "cpu")) not in _DEVICES:
        _refuse(test, f'the device is "cpu", "virtual" or "meta", and not {device!r}')
    if "subtests" in test.fixturenames:
        _refuse(test, "a rank cannot report subtests; use @pytest.mark.parametrize")


def _refuse(test: pytest.Function, reason: str) -> NoReturn:
    __tracebackhide__ = True
    raise pytest.fail.Exception(f"the mark `ranks` of {test.name}: {reason}", False) from None
