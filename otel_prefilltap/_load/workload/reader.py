"""Tell a workload's format from how it begins, and hand it to its reader."""

import re
from pathlib import Path

from ..files import file_errors, open_text
from .arrivals import Window, Workload
from .rows import TableOptions, read_table
from .traces import read_traces

# OTLP, or a download from Jaeger or Tempo.
_TRACES = re.compile(r'"resourceSpans"|"traceId"|^\[\{|^\{"(data|result|batches|trace)":')


def read_workload(path: Path, window: Window, options: TableOptions) -> Workload:
    """Raises LoadError."""
    with file_errors(f"Cannot replay {path}."):
        with open_text(path, options.encoding) as (start, file):
            if not _TRACES.search(start):
                return read_table(file, window, options)
        if options.tenant_column:
            raise ValueError("It is a trace file, and --tenant-column is for tables.")
        if not path.is_file():
            raise ValueError("Traces must be in a file, not a pipe.")
        return read_traces(path, window)
