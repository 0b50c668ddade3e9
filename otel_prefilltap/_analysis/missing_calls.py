"""SQL on `raw_calls` for the calls whose own span is not there: still running, sampled out or lost."""

from .._names import RUNNING
from .._traces.calls import DURATION_FIELDS

DURATION = " + ".join(f"raw_calls.{name}" for name in DURATION_FIELDS)
IN_WINDOW = "coalesce(start_us >= $since, true) AND coalesce(start_us <= $until, true)"

# A running call is listed again by the time that its age has doubled, and when its first token comes. So it
# has gone on in the same phase until its process's last sign of life, unless that listing is overdue. Then
# it has ended, and its span was sampled out or lost.
_LISTING_SLACK_SECONDS = 5  # for a listing to be made and written
UPDATE_RUNNING = f"""
    CREATE TEMP TABLE unlisted AS
    SELECT rowid AS row, start_us / 1e6 + {DURATION} AS seen_at, last_at - seen_at AS seconds
    FROM raw_calls JOIN (
        SELECT sequence_id, max(start_us / 1e6 + {DURATION}) AS last_at FROM raw_calls GROUP BY ALL)
    USING (sequence_id) WHERE outcome = '{RUNNING}';
    DELETE FROM raw_calls USING unlisted
    WHERE raw_calls.rowid = row AND seconds > {DURATION} + {_LISTING_SLACK_SECONDS};
    UPDATE raw_calls SET decode = decode + seconds * sign(decode), server = server + seconds * sign(server)
    FROM unlisted WHERE raw_calls.rowid = row"""

# Each process numbers its calls, sampled or not, so the gaps show how many are missing. A sample's gaps are
# spread evenly, and each call seen stands for several. Otherwise the gaps are calls that have not ended.
_MAX_SAMPLE_SHARE = 0.6  # people sample far less, and a few long calls can leave even gaps in this many
_CHANCE_ERRORS = 4  # standard errors by which more of a sample's calls may follow one another than expected
FIND_GAPS = f"""
    CREATE OR REPLACE TEMP TABLE gaps AS
    SELECT rowid AS raw_row, sequence_id, sequence_number
        - lag(sequence_number) OVER (PARTITION BY sequence_id ORDER BY sequence_number) AS gap
    FROM raw_calls WHERE {IN_WINDOW} QUALIFY gap > 0"""
SEQUENCES = f"""
    CREATE TEMP VIEW sequences AS
    SELECT sequence_id, avg(gap) AS calls_per_seen, 1 / calls_per_seen < {_MAX_SAMPLE_SHARE}
        AND avg((gap = 1)::INT) < 1 / calls_per_seen + {_CHANCE_ERRORS} / sqrt(sum(gap)) AS is_sample
    FROM gaps GROUP BY sequence_id"""

# In a sample, a listing may have passed the sampler where the call's own span did not.
DROP_SAMPLED_RUNNING = f"""
    DELETE FROM raw_calls
    WHERE outcome = '{RUNNING}' AND sequence_id IN (SELECT sequence_id FROM sequences WHERE is_sample)"""
