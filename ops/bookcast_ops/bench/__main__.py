"""`python -m bookcast_ops.bench`: the whole suite, or some of its parts."""

import json
import time
import traceback
from pathlib import Path

import click

from bookcast_ops import Failure
from bookcast_ops.bench import report
from bookcast_ops.bench.parts import Outcome
from bookcast_ops.bench.suite import PARTS, WHOLE_SUITE
from bookcast_ops.runtime.runner import exit_on_sigterm

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command(context_settings={"show_default": True}, epilog=f"Parts: {', '.join(PARTS)}.")
@click.argument("names", nargs=-1, type=click.Choice(list(PARTS), case_sensitive=False), metavar="[PART]...")
@click.option("--results", "path", type=_FILE, default="bench-results.json", help="Each part replaces its own there.")
@click.option("--saved", is_flag=True, help="Run nothing: report the saved results.")
@click.option("--chart", type=_FILE, metavar="SVG", help="Draw latency against load, from `load` and `capacity`.")
def main(names: tuple[str, ...], path: Path, saved: bool, chart: Path | None) -> None:
    """Measure Bookcast beside its peers, and print the figures as Markdown."""
    exit_on_sigterm()
    try:
        outcomes, machine = _load(path), None
        if saved and (not outcomes or set(names) - set(outcomes)):
            raise Failure(f"{path} has no results for {', '.join(sorted(set(names) - set(outcomes))) or 'any part'}")
        chosen = [name for name in dict.fromkeys(names or WHOLE_SUITE) if not saved or name in outcomes]
        for name in chosen:
            if not saved:
                _save(path, outcomes)  # so that a path that cannot be written shows before the wait
                outcomes[name] = _measure(name, outcomes.get(name, {}))
                _save(path, outcomes)
            if machine != outcomes[name]["machine"]:
                click.echo(f"{(machine := outcomes[name]['machine'])}\n")
            click.echo(f"{report.part_section(name, outcomes[name])}\n")
        click.echo(report.targets_section({name: outcomes[name] for name in chosen}))
        if chart:
            from bookcast_ops.bench.chart import draw  # matplotlib is in the bench extra

            draw(outcomes, chart)
    except (Failure, OSError) as error:
        raise click.ClickException(str(error)) from None
    if failed := [name for name in chosen if report.has_failed(outcomes[name])]:
        raise click.ClickException(f"something failed in: {', '.join(failed)}")


def _measure(name: str, earlier: Outcome) -> Outcome:
    click.echo(f"Running {name}", err=True)
    started = time.monotonic()
    try:
        outcome = PARTS[name].measure(earlier.get("rows", {}))
    except Exception as error:  # the other parts are still worth their minutes
        traceback.print_exc()
        outcome = {"error": repr(error)}
    return outcome | {"machine": report.describe_machine(), "seconds": time.monotonic() - started}


def _load(path: Path) -> dict[str, Outcome]:
    try:
        outcomes: dict[str, Outcome] = json.loads(path.read_bytes()) if path.exists() else {}
        if all("machine" in outcome and "seconds" in outcome for outcome in outcomes.values()):
            return outcomes
    except (ValueError, AttributeError, TypeError):
        pass
    raise Failure(f"{path} is not a file of the suite's results: remove it, or give another --results")


def _save(path: Path, outcomes: dict[str, Outcome]) -> None:
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(json.dumps(outcomes, indent=1))
    draft.replace(path)


if __name__ == "__main__":
    main()
