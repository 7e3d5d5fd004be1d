"""The options that say which installation the manual's examples run against."""

from pathlib import Path

import pytest
from runner import Installation


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--prefix", required=True, help="where Rankwise is installed")
    parser.addoption("--programs", required=True, help="the folder of the example programs")


@pytest.fixture
def installation(request: pytest.FixtureRequest) -> Installation:
    prefix, programs = (request.config.getoption(name) for name in ("prefix", "programs"))
    return Installation(Path(prefix).resolve(), Path(programs).resolve())
