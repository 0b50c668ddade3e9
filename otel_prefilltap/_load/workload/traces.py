"""The shape of the traffic in one of our trace files. Traces hold no text, so neither does a replay."""

from pathlib import Path

from ..._analysis.options import Options
from ..._analysis.store import MIN_SEEN_SHARE, Store
from ..._names import CANCELLED, OK
from ..._text import BYTES_PER_TOKEN, counted, percent
from ..._traces.calls import ReadSummary
from ..._traces.database import temporary
from ..._traces.files import Files
from .arrivals import Calls, Window, Workload

_OUTPUT_TOKENS = 128  # for a file in which no reply has a length or a limit
_NOTABLE_CACHE_SHARE = 0.05

# Sizes are a call's own counts, or else what the file's other calls suggest. A call refused as invalid was
# never work for the engine, but one that timed out or was throttled was real demand. A reply that failed
# would have been longer than what came.
_SIZED = f"""
    CREATE TABLE sized AS
    WITH seen AS (
        SELECT *,
            error_type LIKE '4__' AND coalesce(error_type NOT IN ('408', '429', '499'), false) AS invalid,
            if(outcome IN ('{OK}', '{CANCELLED}'),
                coalesce(nullif(output_tokens, 0), if(buffered, NULL, nullif(chunks, 0))), NULL) AS made,
            median(request_bytes / nullif(input_tokens, 0)) OVER () AS bytes_per_token
        FROM calls)
    SELECT *, coalesce(
            nullif(input_tokens, 0),
            round(request_bytes / coalesce(bytes_per_token, {BYTES_PER_TOKEN})),
            quantile_disc(nullif(input_tokens, 0), 0.5) OVER own) AS prompt,
        coalesce(made, least(max_tokens, coalesce(quantile_disc(made, 0.5) OVER own,
            quantile_disc(made, 0.5) OVER (), max_tokens, {_OUTPUT_TOKENS}))) AS reply,
        NOT (invalid OR only_prompt) AND prompt IS NOT NULL AS kept
    FROM seen WINDOW own AS (PARTITION BY tenant_id)"""

_KEPT = """
    SELECT (start_us - min(start_us) OVER ()) / 1e6 AS at, prompt AS input_tokens, reply AS output_tokens,
        coalesce(tenant, '') AS tenant, '' AS blocks
    FROM sized WHERE kept ORDER BY start_us, span_id"""

_NOTES = {
    "invalid": "Left out {} that the server refused as invalid (4xx).",
    "only_prompt AND NOT invalid": "Left out {} for embeddings or reranking.",
    "NOT (kept OR invalid OR only_prompt)": "Left out {} with neither a token count nor a request size.",
    "kept AND prompt IS DISTINCT FROM input_tokens": "Estimated the prompt length of {} with no token count.",
    "kept AND coalesce(made != output_tokens, true)": "Estimated the reply length of {} with no full count.",
}


def read_traces(path: Path, window: Window) -> Workload:
    reading = ReadSummary()
    with temporary(Store) as store:
        store.fill(Files([path]).read(reading), Options())
        store.db.execute(_SIZED)
        calls = Calls(**store.arrays(_KEPT))
        notes = reading.cut_off + reading.skipped + _notes(store)
    if not calls:
        raise ValueError(
            " ".join(["It is neither JSON Lines nor traces of chat calls from prefilltap.", *notes])
        )
    return Workload(window.select(calls), notes)


def _notes(store: Store) -> list[str]:
    counts = {
        note: store.value(f"SELECT count(*) FROM sized WHERE {which}") for which, note in _NOTES.items()
    }
    notes = [note.format(counted(count, "call")) for note, count in counts.items() if count]
    if (seen := store.seen_share() or 1.0) < MIN_SEEN_SHARE:
        notes.append(
            f"The traces hold about {percent(seen)} of the calls made, as after sampling. "
            f"--speed {1 / seen:.2g} gives about the full rate."
        )
    if (targets := store.value("SELECT count(DISTINCT (server_id, model)) FROM sized WHERE kept")) > 1:
        notes.append(f"The calls went to {targets:,} different servers or models, and now all go to one.")
    share = store.value("SELECT sum(cached_tokens) / nullif(sum(input_tokens), 0) FROM sized WHERE kept") or 0
    if share >= _NOTABLE_CACHE_SHARE:
        notes.append(
            f"{percent(share)} of the recorded prompt tokens came from the prefix cache. Replayed prompts do "
            f"not, so they take more prefill; --input-scale {max(1 - share, 0.01):.2f} gives about the same."
        )
    return notes
