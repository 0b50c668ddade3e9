"""`prefilltap whatif`"""

from dataclasses import fields
from typing import Any

import click

from .load import COUNT, factor, step_options, tenant_limit
from .options import json_option, slo_settings, traced_slo_options
from .source import select_source, source_options

_TENANTS: dict[str, Any] = {"multiple": True, "metavar": "TENANT"}
_REPLICAS = click.IntRange(1, 1000)
_MAX_WORKERS = 64  # for prefill; the time of a run grows with them
_CURRENT: dict[str, tuple[str, Any]] = {  # the name of each in the model, and its type
    "max-num-seqs": ("slots", COUNT["type"]),
    "max-num-batched-tokens": ("token_budget", COUNT["type"]),
    "long-prefill-token-threshold": ("chunk_cap", click.IntRange(0, 10**8)),
    "kv-tokens": ("kv_tokens", COUNT["type"]),
    "async-scheduling": ("ahead", click.BOOL),
    "max-running-requests": ("slots", COUNT["type"]),
    "chunked-prefill-size": ("token_budget", COUNT["type"]),
    "enable-mixed-chunk": ("prefill_first", lambda text: not click.BOOL(text)),
    "prefill-workers": ("prefill_workers", click.IntRange(0, _MAX_WORKERS)),
    "replicas": ("replicas", _REPLICAS),
}


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.lstrip("-").replace("_", "-").partition("=")
    if name not in _CURRENT or not value:
        raise click.BadParameter(f"{text!r} is not NAME=VALUE, with one of the names {', '.join(_CURRENT)}")
    return _CURRENT[name][0], _CURRENT[name][1](value)


@click.command(
    short_help="Predict what a change would do to each tenant.",
    epilog="\b\nExamples:\n"
    "  prefilltap whatif traces.jsonl --ttft-slo 1s\n"
    "  prefilltap whatif traces.jsonl --limit globex=2 --traffic 1.5",
)
@source_options
@click.option("--without", help="Remove this tenant's calls.", **_TENANTS)
@click.option(
    "--limit", "limits", type=tenant_limit, multiple=True, metavar="TENANT=N", help="Calls at once."
)
@click.option("--low-priority", help="Admit this tenant's calls after the others'.", **_TENANTS)
@click.option("--fix-cache", help="What this tenant sent before comes from the prefix cache.", **_TENANTS)
@click.option("--fair", is_flag=True, help="Admit first the tenant that was served the fewest tokens.")
@click.option("--replicas", type=_REPLICAS, metavar="N", help="In all, with round-robin routing.")
@click.option(
    "--prefill-workers",
    type=click.IntRange(1, _MAX_WORKERS),
    metavar="N",
    help="Of each replica, if it has any.",
)
@click.option("--traffic", type=factor, metavar="FACTOR", help="The calls arrive this many times as fast.")
@click.option(
    "--max-num-seqs", "--max-running-requests", "slots", help="Calls that a replica runs at once.", **COUNT
)
@step_options
@click.option("--enable-mixed-chunk", "mixed_chunk", is_flag=True, help="SGLang: decode beside prompts.")
@click.option(
    "--current",
    type=_setting,
    multiple=True,
    metavar="NAME=VALUE",
    help=f"Correct a setting that was found: {', '.join(_CURRENT)}.",
)
@click.option("--model", help="Predict for this model. By default, for the busiest.")
@click.option("--server", metavar="HOST:PORT", help="Predict for this server. By default, for the busiest.")
@traced_slo_options
@json_option
def command(**given: Any) -> None:
    """Fit a model of the engine to traces, and replay them through it with the changes given.

    With no change given, search for the best ones, the headroom and the fewest replicas that meet the SLO,
    which is a TTFT of 500ms unless you give another. The exit status is 1 if no prediction can be made.
    """
    from .._analysis.whatif.ask import ask
    from .._analysis.whatif.change import Change
    from .._analysis.whatif.pools import CannotPredict
    from .._show.status import print_json, progress
    from .._show.whatif import print_whatif

    given["limits"], known = dict(given["limits"]), dict(given["current"])
    change = Change(**{field.name: given[field.name] for field in fields(Change)})
    source, options = select_source(given, **slo_settings(given))
    try:
        with progress("Reading traces") as bar:
            answer = ask(source, options, bar.read, change, known, given["model"], given["server"])
    except CannotPredict as error:
        if given["as_json"]:
            print_json({"groups": [], "refused": str(error)})
        raise
    (print_json if given["as_json"] else print_whatif)(answer)
