"""Where a trace can be opened. Each function gives a URL with a placeholder for the trace id."""

import json
from datetime import datetime
from urllib.parse import urlencode

from ..._urls import without_secrets

PLACEHOLDER = "TRACE_ID_HERE"  # needs no escaping, in a URL or in JSON


def jaeger_link(address: str) -> str:
    return f"{without_secrets(address).rstrip('/')}/trace/{PLACEHOLDER}"


def grafana_link(address: str, data_source_uid: str, start: datetime, end: datetime) -> str:
    """Explore, as Grafana documents it for outside tools. Tempo's query editor takes a bare trace id."""
    query = {
        "refId": "A",
        "datasource": {"type": "tempo", "uid": data_source_uid},
        "queryType": "traceql",
        "query": PLACEHOLDER,
    }
    period = {"from": str(int(start.timestamp()) * 1000), "to": str(int(end.timestamp() + 1) * 1000)}
    panes = {"trace": {"datasource": data_source_uid, "queries": [query], "range": period}}
    parameters = urlencode({"schemaVersion": 1, "panes": json.dumps(panes, separators=(",", ":"))})
    return f"{without_secrets(address).rstrip('/')}/explore?{parameters}"
