import secrets
from pathlib import Path
from typing import Final

import click
from rich.console import Console
from rich.progress import Progress

from bookcast_core.archive.reader import Archive
from bookcast_core.freshness import SECOND
from bookcast_core.protocol.subscription import check_pattern
from bookcast_ops import Failure
from bookcast_ops.commands.options import FILE, Finite
from bookcast_ops.record.export import files, tables
from bookcast_ops.runtime import runner

_WRITERS: Final = {".csv": files.write_csv, ".parquet": files.write_parquet}


@click.command("export")
@click.argument("table", type=click.Choice(["trades", "bars", "levels", "books"], case_sensitive=False))
@click.argument("source", type=FILE, metavar="ARCHIVE")
@click.argument("output", type=FILE)
@click.argument("patterns", nargs=-1, metavar="[PATTERN]...")
@click.option("--from", "start", metavar="TIME", help="ISO 8601, or s, ms, µs or ns since 1970.  [default: the start]")
@click.option("--until", "end", metavar="TIME", help="[default: the end]")
@click.option("--interval", type=Finite(0.001, 1e7), metavar="SECONDS", help="[default: 60 for bars, 1 for books]")
@click.option("--depth", type=click.IntRange(1), default=10, help="Books: levels a side.")
@click.option("--force", is_flag=True, help="Replace OUTPUT if it exists.")
def command(
    table: str,
    source: Path,
    output: Path,
    patterns: tuple[str, ...],
    start: str | None,
    end: str | None,
    interval: float | None,
    depth: int,
    force: bool,
) -> None:
    """Write one table of an archive to OUTPUT, a .csv or .parquet file.

    levels is every change of every level, and books is the top of each book, sampled.
    """
    write = _WRITERS.get(output.suffix.lower())
    if write is None:
        raise click.UsageError(f"OUTPUT must end in .csv or .parquet, and {output} does not")
    if output.exists() and not force:
        raise Failure(f"{output} exists; --force replaces it")
    runner.exit_on_sigterm()
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    unfinished = output.with_name(f".{secrets.token_hex(8)}.part")
    try:
        archive = Archive(source, start, end, ("--from", "--until"))
        chosen = [check_pattern(each) for each in patterns or ["*"]]
        selection = tables.Selection(archive, chosen, lambda text: console.print(f"warning: {text}"))
        if table == "bars":
            content = tables.bars(selection, interval or 60)
        elif table == "books":
            content = tables.books(selection, round((interval or 1) * SECOND), depth)
        else:
            content = tables.trades(selection) if table == "trades" else tables.levels(selection)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task(table, total=archive.size)
            archive.report_progress(lambda size: progress.advance(task, size))
            count = write(content, unfinished)
        unfinished.replace(output)
    except ValueError as error:
        raise Failure(str(error)) from None
    except OSError as error:
        raise Failure(f"cannot write {output}: {error.strerror or error}") from None
    finally:
        if unfinished.exists():
            unfinished.unlink()
    console.print(f"wrote {count:,} rows to {output}")
