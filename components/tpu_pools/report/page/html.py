"""Rendering the page. The template escapes every value."""

from datetime import UTC, datetime

from jinja2 import Environment, PackageLoader, StrictUndefined

from tpu_pools.report.page import charts
from tpu_pools.report.page.past import Past
from tpu_pools.report.timeline import percentile
from tpu_pools.spec.durations import roughly
from tpu_pools.spec.values import clipped, counted


def page(past: Past) -> str:
    loader = PackageLoader("tpu_pools.report.page", ".")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    templates.filters |= {
        "number": lambda it: f"{it:.2f}" if 0 < it < 10 and it % 1 else f"{it:,.0f}",
        "time": lambda it: datetime.fromtimestamp(it, UTC).strftime("%a %d %b %Y %H:%M"),
        "span": roughly,
        "percentile": percentile,
        "counted": counted,
        "clipped": clipped,
    }
    with charts.style():
        return templates.get_template("page.html").render(past=past, charts=charts)
