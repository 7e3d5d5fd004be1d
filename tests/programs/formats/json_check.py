"""Reads what `rankwise plan`, `bench` and `report` print with --json, with a strict parser.

Its arguments are the paths of the command and of rank_program.
"""

import contextlib
import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

RANKWISE, RANK_PROGRAM = map(os.path.abspath, sys.argv[1:])
JOB = ["--cluster", "h100", "--gpus", "8", "--seq", "1024", "--batch", "8"]
ODD_TEXT = 'a "b" \\ \n\x1b é'


def output(*arguments: str | bytes, status: int = 0) -> str:
    done = subprocess.run([RANKWISE, *arguments], capture_output=True)
    assert done.returncode == status, (arguments, done.returncode, done.stderr)
    return done.stdout.decode()


def refuse(constant: str) -> NoReturn:
    raise AssertionError(f"{constant} is not JSON")


def document(*arguments: str | bytes) -> Any:
    return json.loads(output(*arguments, "--json"), parse_constant=refuse)


def near(value: float, expected: float) -> bool:
    return abs(value - expected) <= 1e-9 * abs(expected)


def check_against_csv(objects: list[dict[str, Any]], *arguments: str) -> None:
    """Checks that the objects have the CSV's rows, and its columns before any other key."""
    rows = list(csv.DictReader(output(*arguments, "--csv").splitlines()))
    assert rows
    for values, row in zip(objects, rows, strict=True):
        assert list(values)[: len(row)] == list(row)
        for key, cell in row.items():
            value = values[key]
            if isinstance(value, float):
                assert cell in [f"{value:{form}}" for form in (".3f", ".4f", ".6g")], (key, value)
            elif key == "fits":
                assert value is (cell == "yes")
            else:
                assert value == (cell if key in ("op", "recompute") else int(cell)), (key, value)


def check_plan() -> None:
    search = ["plan", "--model", "gpt2", *JOB, "--pp", "2"]
    plan = document(*search, "--svg", "plan.svg", "--trace", "step.json")
    assert Path("plan.svg").stat().st_size > 0 and json.loads(Path("step.json").read_text())
    check_against_csv(plan["layouts"], *search)
    head = [plan[key] for key in ("model", "cluster", "gpus", "seq", "batch", "gpu_memory_GiB")]
    assert head == ["gpt2", "h100", 8, 1024, 8, 80]
    assert repr(plan["parameters"]) == "124439808"
    assert f"{plan['fitting_layouts']} of {plan['possible_layouts']} layouts" in output(*search)
    for layout in plan["layouts"]:
        parts = [value for key, value in layout.items() if key.endswith("_s") and key != "step_s"]
        assert near(sum(parts), layout["step_s"])
        assert near(layout["memory_GiB"] + layout["overhead_GiB"], layout["needed_GiB"])
        assert layout["stage"] in (0, 1)

    plan = document("plan", "--model", "llama3-405b", *JOB, "--pp", "1", "--tp", "8")
    assert plan["fitting_layouts"] == 0 and not any(one["fits"] for one in plan["layouts"])
    assert plan["least_needed_GiB"] == min(one["needed_GiB"] for one in plan["layouts"]) > 80

    name = ODD_TEXT.encode() + b"\xff.json"
    model = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 1, "vocab_size": 99}
    Path(os.fsdecode(name)).write_text(json.dumps(model))
    assert document("plan", "--model", name, *JOB)["model"] == ODD_TEXT + "\ufffd.json"

    assert output(*search, "--json", "--csv", status=108) == ""
    assert output(*search, "--json", "--svg", "absent/plan.svg", status=1) == ""


def check_bench() -> None:
    cluster = {"algorithms": "ideal", "nic": {"bandwidth": "1GB/s"}}
    world = {"backend": "sim", "world_size": 4, "sim": {"cluster": cluster}}
    Path("slow.json").write_text(json.dumps(world))
    simulated = ["bench", "--config", "slow.json", "--sizes", "1MB,8GB"]
    bench = document(*simulated)
    assert (bench["backend"], bench["predicted"]) == ("sim", True)
    assert near(bench["results"][0]["algbw_GBps"], 2 / 3)
    check_against_csv(bench["results"], *simulated)

    bench = document("run", "-n", "3", RANKWISE, "bench", "--op", "allgather", "--sizes", "100")
    assert (bench["backend"], bench["predicted"]) == ("tcp", False)
    (result,) = bench["results"]
    assert (result["op"], result["ranks"], result["bytes"]) == ("allgather", 3, 96)
    assert near(result["algbw_GBps"], 96 / result["time_us"] / 1e3)

    assert output(*simulated, "--csv", "--json", status=108) == ""
    world["sim"] = {"faults": [{"kind": "crash", "rank": 1, "at_time": "1ms"}], "cluster": cluster}
    Path("slow.json").write_text(json.dumps(world))
    output("check", "slow.json")
    assert output(*simulated, "--json", status=1) == ""


def check_report() -> None:
    Path("gpus.json").write_text('{"backend": "sim", "device": "meta", "trace": "run.json"}')
    output("run", "-n", "2", "--config", "gpus.json", RANK_PROGRAM, "streams")
    report = document("report", "run.json", "--svg", "run.svg")
    assert Path("run.svg").stat().st_size > 0
    assert (report["world_size"], report["backend"], report["failure"]) == (2, "sim", None)
    assert report["peak_memory"] == {"bytes": 128 << 20, "rank": 0}
    assert report["straggler"] is None
    events = json.loads(Path("run.json").read_text())["traceEvents"]
    products = [e["dur"] for e in events if (e.get("cat"), e.get("name")) == ("kernel", "multiply")]
    kernel = report["kernels"][0]
    assert (kernel["name"], kernel["count"], kernel["bytes"]) == ("multiply", 3, 64 << 20)
    assert near(kernel["total_s"], sum(products) / 2e6)
    assert near(kernel["each_s"], sum(products) / 6e6)
    assert near(report["spans"][0]["gpu_s"], report["breakdown"]["compute"]["mean_s"])

    # Rank 0 waits 3 ms for rank 1, and then their data moves for 1 ms. Rank 2 wrote nothing.
    def event(category: str, rank: int, begin: int, end: int, **args: Any) -> dict[str, Any]:
        times = {"ts": 1000 * begin, "dur": 1000 * (end - begin)}
        return {"ph": "X", "cat": category, "name": ODD_TEXT, "pid": rank, **times, "args": args}

    call = {"site": ODD_TEXT, "algorithm": "ring", "meeting": "1", "request": 1, "bytes": 8}
    events = [
        event("call", 0, 0, 4, waiting_us=3000, tensor="x", **call),
        event("wait", 0, 0, 4, request=1),
        event("rank", 0, 0, 4, dropped_events=0, failure=ODD_TEXT),
        event("span", 1, 0, 3),
        event("call", 1, 3, 4, waiting_us=0, **call),
        event("wait", 1, 3, 4, request=1),
    ]
    about = {"rankwise": 1, "backend": "tcp", "world_size": 3}
    Path("late.json").write_text(json.dumps({"otherData": about, "traceEvents": events}))
    text = output("report", "late.json", "--json")
    report = json.loads(text, parse_float=lambda number: round(float(number), 12))
    assert (report["time_s"], report["failure"], report["peak_memory"]) == (0.004, ODD_TEXT, None)
    incomplete = [report[f"{why}_ranks"] for why in ("missing", "unfinished", "truncated")]
    assert incomplete == [[2], [1], []]
    assert {name: list(part.values()) for name, part in report["breakdown"].items()} == {
        "compute": [0.0015, 0.375, 0.003, 1],
        "exposed": [0.0025, 0.625, 0.004, 0],
        "waiting": [0.0015, 0.375, 0.003, 0],
        "moving": [0.001, 0.25, 0.001, 0],
        "hidden": [0, 0, 0, 0],
    }
    assert list(report["breakdown"]["hidden"]) == ["mean_s", "share", "most_s", "most_rank"]
    times = {"exposed_s": 0.004, "waiting_s": 0.003, "moving_s": 0.001, "hidden_s": 0}
    assert report["ranks"][0] == {"rank": 0, "compute_s": 0, **times}
    site = {"site": ODD_TEXT, "call": ODD_TEXT, "tensors": ["x"], "count": 1, "bytes": 8}
    costs = {"exposed_s": 0.0025, "waiting_s": 0.0015, "hidden_s": 0, "algorithm": "ring"}
    assert report["sites"] == [site | costs] and report["kernels"] == []
    assert report["spans"] == [{"name": ODD_TEXT, "host_s": 0.0015, "gpu_s": 0}]
    assert report["straggler"] == {"rank": 1, "mean_wait_s": 0.003, "site": ODD_TEXT}

    # A GPU waits 9 ms for its host, and then computes for 1 ms.
    events = [
        event("kernel", 0, 9, 10, site="a.py:1", bytes=8),
        event("rank", 0, 0, 10, dropped_events=0),
    ]
    about = {"rankwise": 1, "backend": "sim", "world_size": 1}
    Path("idle.json").write_text(json.dumps({"otherData": about, "traceEvents": events}))
    report = document("report", "idle.json", "--svg", "idle.svg")
    assert near(report["breakdown"]["compute"]["share"], 0.1)
    assert near(report["breakdown"]["idle"]["share"], 0.9)
    assert near(report["ranks"][0]["idle_s"], 0.009)
    rows = [line.split()[:4] for line in output("report", "idle.json").splitlines()]
    assert ["idle", "9.00", "ms", "90.0%"] in rows
    assert 'width="90.0" height="14.0" fill="#b7e1b0"' in Path("idle.svg").read_text()

    assert output("report", "late.json", "--json", "--svg", "absent/run.svg", status=1) == ""


with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    check_plan()
    check_bench()
    check_report()
print("all passed")
