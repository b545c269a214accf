"""The suite's results as Markdown."""

import os
import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.metadata import version

import psutil
import zmq

from bookcast_core import __version__
from bookcast_ops import Failure
from bookcast_ops.bench.brokers import find_program
from bookcast_ops.bench.parts import Outcome, Rows
from bookcast_ops.bench.suite import PARTS, TARGETS

_HEADINGS = {"relay_cpu": "server_cpu"}


def describe_machine() -> str:
    processor = _found(r"Model name:\s*(.+)", "lscpu") or platform.machine()
    versions = {
        "Python": platform.python_version(),
        "Bookcast": __version__,
        "pyzmq": zmq.pyzmq_version(),
        "libzmq": zmq.zmq_version(),
        "msgpack": version("msgpack"),
        "Redis": _found(r"v=(\S+)", "redis-server", "--version"),
        "NATS": _found(r"v(\d\S+)", "nats-server", "--version"),
    }
    hardware = f"{os.cpu_count()} cores of {processor}, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    software = ", ".join(f"{name} {number or 'not installed'}" for name, number in versions.items())
    return f"{hardware}, {platform.system()} {platform.release()}. {software}."


def part_section(name: str, outcome: Outcome) -> str:
    heading = f"## {PARTS[name].title}\n\n`make bench ONLY={name}` took {outcome['seconds']:.0f} s."
    rows = {case: row for case, row in outcome.get("rows", {}).items() if "error" not in row}
    columns = PARTS[name].columns or list({column: None for row in rows.values() for column in row})
    headings = ["", *(_HEADINGS.get(column, column) for column in columns)]
    table = _table(headings, ([case, *map(row.get, columns)] for case, row in rows.items()))
    notes = [
        f"{case} {'was skipped' if each.get('skipped') else 'failed'}: {each['error']}"
        for case, each in _unmeasured(outcome).items()
    ]
    notes += [f"{case} failed: {row['faults']}" for case, row in rows.items() if row.get("faults")]
    return "\n\n".join([heading, *[table] * bool(rows), *notes])


def has_failed(outcome: Outcome) -> bool:
    faulty = any(row.get("faults") for row in outcome.get("rows", {}).values())
    return faulty or any(not each.get("skipped") for each in _unmeasured(outcome).values())


def _unmeasured(outcome: Outcome) -> Rows:
    cases = {"The part": outcome} | outcome.get("rows", {})
    return {case: each for case, each in cases.items() if "error" in each}


def targets_section(outcomes: dict[str, Outcome]) -> str:
    rows = [
        [target.measure, f"{target.sign} {target.bound:g}", *target.judge(outcomes[target.part])]
        for target in TARGETS
        if target.part in outcomes
    ]
    return f"## Targets\n\n{_table(['Measure', 'Target', 'Result', ''], rows)}" if rows else ""


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(_cell, row))} |" for row in (headings, ["---"] * len(headings), *rows))


def _cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case float() if 0.99 < value < 1:  # a share just below 1 must not be rounded up to 1
            return f"{int(value * 10_000) / 10_000}"
        case int() | float():
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)


def _found(pattern: str, program: str, *arguments: str) -> str | None:
    with suppress(Failure):
        output = subprocess.run([find_program(program), *arguments], capture_output=True, text=True).stdout
        if match := re.search(pattern, output):
            return match[1]
    return None
