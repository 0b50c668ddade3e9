"""Tell a workload's format from how it begins, and hand it to its reader."""

from pathlib import Path

from ..client.errors import file_errors
from ..table import open_text
from .arrivals import Window, Workload
from .rows import TableOptions, read_table
from .traces import read_traces


def read_workload(path: Path, window: Window, options: TableOptions) -> Workload:
    """Raises LoadError."""
    with file_errors(f"Cannot replay {path}."):
        with open_text(path, options.encoding) as (start, file):
            if not start.startswith(('{"', "[{")) and '{"resourceSpans"' not in start:
                return read_table(file, window, options)
        if options.tenant_column:
            raise ValueError("It is a trace file, and --tenant-column is for tables.")
        if not path.is_file():
            raise ValueError("Traces must be in a file, not a pipe.")
        return read_traces(path, window)
