"""Fuzzes each parser under atheris, in a process of its own. An input that fails is saved among the regressions."""

import argparse
import logging
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

_NAMES = "session", "trunk", "json", "archive"
_PRODUCT = ["bookcast", "bookcast_core", "bookcast_handler", "bookcast_ops", "bookcast_relay"]
_INPUT_BYTES_MAX = 1 << 17
_REGRESSIONS = Path(__file__).with_name("regressions")


def fuzz(name, seconds, corpus):
    with atheris.instrument_imports(include=_PRODUCT):
        from fuzz.mutation import Mutator
        from fuzz.targets import TARGETS

    logging.getLogger().addHandler(logging.NullHandler())  # every refused input would be a line
    target, rng = TARGETS[name], random.Random()
    seeds = target.seeds()
    for number, seed in enumerate(seeds):
        Path(corpus, f"seed-{number}").write_bytes(seed)
    mutator = Mutator(rng, seeds, lambda data: atheris.Mutate(data or b"\0", len(data) + 16))

    def mutate(data, max_size, seed):
        rng.seed(seed)
        mutated = mutator.mutate(data)
        return mutated if len(mutated) <= max_size else data

    _REGRESSIONS.mkdir(exist_ok=True)
    options = {"max_total_time": seconds, "max_len": _INPUT_BYTES_MAX, "timeout": 30, "mutate_depth": 2}
    options |= {"artifact_prefix": f"{_REGRESSIONS / name}-", "report_slow_units": 30, "print_final_stats": 1}
    arguments = [f"-{option}={value}" for option, value in options.items()]
    atheris.Setup([sys.argv[0], corpus, *arguments], target.run, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(prog="fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TARGET", help=f"any of {', '.join(_NAMES)}; all by default")
    parser.add_argument("--seconds", type=int, default=600, help="for each")
    parser.add_argument("--corpus", help="a folder in which to keep one target's inputs between runs")
    options = parser.parse_args()
    if unknown := set(options.names) - set(_NAMES):
        parser.error(f"there is no target {unknown.pop()}; the choices are {', '.join(_NAMES)}")
    if options.seconds < 1 or (options.corpus and len(options.names) != 1):
        parser.error("--seconds must be at least 1, and --corpus needs just one target")
    if options.corpus:
        Path(options.corpus).mkdir(parents=True, exist_ok=True)
        fuzz(options.names[0], options.seconds, options.corpus)  # libFuzzer ends the process
    failed = []
    for name in options.names or _NAMES:
        with tempfile.TemporaryDirectory() as corpus:
            command = [sys.executable, "-m", "fuzz", name, "--seconds", str(options.seconds), "--corpus", corpus]
            if subprocess.run(command).returncode:
                failed.append(name)
    sys.exit(f"failed: {', '.join(failed)}; the inputs are in {_REGRESSIONS}" if failed else 0)


main()
