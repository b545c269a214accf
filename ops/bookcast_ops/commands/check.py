from typing import Any

import click

from bookcast_core.auth.credentials import BadFile
from bookcast_ops.commands.options import Finite, Survey, tree_options
from bookcast_ops.monitor.problems import Severity, Thresholds, problems
from bookcast_ops.runtime.logs import printable

_SHOWN = 5
_DEFAULTS = Thresholds()


class _Plugin(click.Command):
    """Exits with UNKNOWN on a usage error, since a monitoring system reads the usual status 2 as critical."""

    def make_context(self, *arguments: Any, **options: Any) -> click.Context:
        try:
            return super().make_context(*arguments, **options)
        except (click.UsageError, BadFile) as error:
            click.echo(f"BOOKCAST UNKNOWN - {error.format_message() if isinstance(error, click.UsageError) else error}")
            raise SystemExit(Severity.UNKNOWN.value) from None


@click.command("check", cls=_Plugin)
@click.option("--warn-lag-ms", type=Finite(0), default=_DEFAULTS.warn_lag_ms, metavar="MS")
@click.option("--critical-lag-ms", type=Finite(0), default=_DEFAULTS.critical_lag_ms, metavar="MS")
@click.option("--warn-session-lag-ms", type=Finite(0), default=_DEFAULTS.warn_session_lag_ms, metavar="MS")
@tree_options
def command(survey: Survey, **thresholds: float) -> None:
    """Judge the whole network in one line. Exits 0 if well, 1 on a warning, 2 if critical, 3 if it cannot tell."""
    reports = survey(1)
    found = problems(reports, Thresholds(**thresholds))
    severities = {problem.severity for problem in found}
    severity = Severity.CRITICAL if Severity.CRITICAL in severities else max(severities, default=Severity.OK)
    texts = [each.text for each in found[:_SHOWN]] + [f"and {len(found) - _SHOWN} more"] * (len(found) > _SHOWN)
    summary = printable("; ".join(texts) or f"all {len(reports)} nodes are well").replace("|", "/")
    lag_ms = max(report["lag_ms"] or 0 for report in reports)
    sessions = sum(report.get("session_count", 0) for report in reports)
    click.echo(f"BOOKCAST {severity.name} - {summary} | nodes={len(reports)} sessions={sessions} lag={lag_ms}ms")
    raise SystemExit(severity.value)
