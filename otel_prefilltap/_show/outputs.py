"""The forms in which a report can be asked for."""

from dataclasses import dataclass
from pathlib import Path

from .._analysis.analysis import Analysis
from .._analysis.compare.comparison import Comparison
from .._analysis.result import Report
from .._analysis.statistics.call_table import call_table
from .._text import write_csv
from .spreadsheet import write_groups
from .status import STANDARD_OUTPUT, output_file, print_json, warn
from .terminal import print_details, print_report

_USUAL_DATA_SOURCE = "tempo"  # the uid in Tempo's own examples, and in ours


@dataclass(frozen=True)
class Outputs:
    details: bool = False
    as_json: bool = False
    csv_path: Path | None = None
    calls_path: Path | None = None
    html_path: Path | None = None
    jaeger_ui: str | None = None
    grafana: str | None = None
    grafana_data_source: str | None = None

    @property
    def printed_formats(self) -> int:
        """How many would take standard output in place of the screen."""
        return self.as_json + [self.csv_path, self.calls_path].count(STANDARD_OUTPUT)

    def write(self, analysis: Analysis, report: Report, comparison: Comparison | None) -> None:
        if self.html_path:
            from .html.report import render_html  # jinja2 is slow to import

            page = render_html(analysis, report, comparison, self._trace_link(report))
            with output_file(self.html_path) as file:
                file.write(page)
        if self.csv_path:
            with output_file(self.csv_path) as file:
                write_groups(file, report)
        if self.calls_path:  # last of the files, since it fits the healthy engines too
            with output_file(self.calls_path) as file:
                write_csv(file, call_table(analysis.store))

        if self.as_json:
            compared = {"compare": comparison.to_dict()} if comparison else {}
            print_json(report.to_dict() | compared)
        elif self.printed_formats:
            for warning in report.warnings + report.notes:
                warn(warning)
        elif self.details:
            print_details(report, comparison)
        else:
            print_report(report, comparison)

    def _trace_link(self, report: Report) -> str | None:
        from .html.links import grafana_link, jaeger_link  # httpx is slow to import

        if self.grafana:
            uid = self.grafana_data_source or _USUAL_DATA_SOURCE
            return grafana_link(self.grafana, uid, report.start, report.end)
        return self.jaeger_ui and jaeger_link(self.jaeger_ui)
