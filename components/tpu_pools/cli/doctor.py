"""`tpu-pools doctor`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import typer
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from tpu_pools.cli.fleet_options import FleetOptions, shared_options, with_cloud
from tpu_pools.cli.output import AsJson, console, inert_lines, print_json
from tpu_pools.doctor.findings import Finding
from tpu_pools.spec.values import counted

if TYPE_CHECKING:
    from tpu_pools.spec.fleet import FleetSpec

_STYLES = {"ok": "green", "warning": "yellow", "failed": "bold red", "skipped": "dim"}


@shared_options
def doctor(options: FleetOptions, as_json: AsJson = False) -> None:
    """Check a stack's tools, credentials, cluster, rights and capacity.

    Changes nothing, and gives a fix with each failure or warning. Exits 1 if a check failed.
    """
    import asyncio

    from tpu_pools.doctor.cloud import check_cloud
    from tpu_pools.doctor.local import check_policies, check_tools
    from tpu_pools.provisioner.preview import check_overrides
    from tpu_pools.spec.foundation import FoundationSpec

    options = options.or_selected()
    if options.stack:
        (spec, foundation), google = options.load(), options.google_keys()
    else:
        spec, foundation, google = _as_last_declared(options), FoundationSpec(), {}
    check_overrides(spec)
    findings = [
        *check_tools(spec, foundation, google),
        *(check_policies(options.stack_file()) if options.stack else ()),
        *asyncio.run(check_cloud(spec, foundation, google)),
    ]
    failed = sum(finding.status == "failed" for finding in findings)
    if as_json:
        print_json({"ok": not failed, "checks": [asdict(finding) for finding in findings]})
    else:
        _show(findings, failed)
    raise typer.Exit(1 if failed else 0)


def _as_last_declared(options: FleetOptions) -> "FleetSpec":
    from tpu_pools.kube.store import no_fleet

    fleet, cluster = options.resolve()
    if (record := with_cloud(fleet, cluster, lambda cloud: cloud.record())) is None:
        raise no_fleet(fleet)
    return record.spec.model_copy(update={"cluster": cluster})


def _show(findings: list[Finding], failed: int) -> None:
    table = Table.grid(padding=(0, 2))
    for wraps in (False, False, True):
        table.add_column(no_wrap=not wraps, overflow="fold")
    for finding in findings:
        detail = Text(inert_lines(finding.detail))
        if finding.fix:
            detail.append(f"\nFix: {inert_lines(finding.fix)}", "bold")
        table.add_row(Text(finding.status, _STYLES[finding.status]), finding.check, detail)
    out = console()
    out.print(Padding(table, (0, 0, 1, 0), expand=False))
    out.print(f"{counted(failed, 'check')} failed." if failed else "No check failed.")
