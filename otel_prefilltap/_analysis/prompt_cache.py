"""Which tokens should have come from the prefix cache and did not, and why.

A span says how much of its prompt was sent before, in bytes. Sizes alone also link a conversation's turns,
whichever workers sent them: what comes before a turn's last reply is as long as the previous turn's whole
prompt. That gives the exact tokens that could have been cached, and where and when they were last used.
"""

from typing import NamedTuple

from .._phases.estimator.constants import CACHE_BLOCK_TOKENS
from .._text import BYTES_PER_TOKEN


class Reason(NamedTuple):
    because: str
    fix: str


REASONS = {
    "tools_changed": Reason(
        "its tools change between calls",
        "send the same tools each time, with them and their keys in one order",
    ),
    "system_changed": Reason(
        "its system prompt changes between calls",
        "move what varies, such as a time or an id, from the system prompt to the last message",
    ),
    "history_changed": Reason(
        "its earlier messages are dropped or rewritten",
        "only append to a conversation, and trim it seldom and by much",
    ),
    "not_marked": Reason(
        "its prompts have no cache marker",
        "put cache_control (in Bedrock's Converse, a cachePoint) on the last message",
    ),
    "other_replica": Reason(
        "a session's turns go to different replicas",
        "route each session to one replica, by a hash of its id or with a router that knows the caches",
    ),
    "expired": Reason(
        "its turns are further apart than the cache lasts",
        "ask the provider for a longer lifetime (ttl in cache_control, or prompt_cache_retention)",
    ),
    "evicted": Reason(
        "the engine no longer holds what it was sent",
        "give the KV cache more memory or offload it, or add a replica and route by session",
    ),
    "unknown": Reason(
        "the traces do not show why",
        "check that caching is on and that no gateway or chat template rewrites prompts, and keep each "
        "session on one replica (at OpenAI, with prompt_cache_key)",
    ),
}

_MIN_HOSTED_TOKENS = 1024  # providers cache no shorter prompt
_LIFETIME_SECONDS = 300  # the shortest that providers promise
_BYTES_ERROR = 1.5  # as a factor, where tokens are reckoned from bytes: code is denser than prose
# Of a tenant's calls that look like later turns, so many must prove to be. One worker in 50 sees that much.
_MIN_PROVEN_SHARE = 0.02
# Misses are a tenant's fault only if they recur, and are this share of all the tokens that it had computed.
_MIN_MISSES, _MIN_MISSED_SHARE = 3, 0.25

# From `named` in `store.py`. `held` is what the cache held: as reported, or else as the prompts show.
CACHE_USE = f"""
    CREATE TEMP TABLE cache_use AS
    WITH prompts AS (
        SELECT *, hash(tenant, model) AS caller,
            coalesce(nullif(input_tokens, 0), prompt_bytes / {BYTES_PER_TOKEN}) AS tokens,
            tokens / prompt_bytes AS per_byte, repeated_bytes >= earlier_bytes AS is_same,
            if(reports_cache AND input_tokens > 0, coalesce(cached_tokens, 0), NULL) AS hit,
            -- A change counts only if the server's hit ended there too.
            CASE WHEN provider_reason IN ('tools_changed', 'system_changed') THEN provider_reason
                WHEN provider_reason IN ('messages_changed', 'input_changed', 'context_compacted')
                    THEN 'history_changed'
                WHEN unmarked AND is_hosted THEN 'not_marked'
                WHEN 2 * coalesce(hit, 0) < (repeated_bytes + reusable_bytes) * per_byte
                    THEN changed || '_changed' END AS fault
        FROM named JOIN servers USING (server) WHERE prompt_bytes > 0
        QUALIFY max(reusable_bytes) OVER (PARTITION BY caller) > {CACHE_BLOCK_TOKENS}),
    turns AS (
        SELECT turn.*, previous.span_id AS previous_turn, previous.tokens AS previous_tokens,
            previous.start_us AS previous_us
        FROM prompts AS turn ASOF LEFT JOIN prompts AS previous ON turn.caller = previous.caller
            AND turn.earlier_bytes = previous.prompt_bytes AND turn.start_us > previous.start_us),
    possible AS (
        SELECT *, avg(coalesce(is_same OR changed IS NOT NULL OR hit > previous_tokens - {CACHE_BLOCK_TOKENS},
                false)::INT) FILTER (earlier_bytes > 0) OVER own > {_MIN_PROVEN_SHARE} AS has_sessions,
            -- Text that is new in each system prompt could not be cached, wherever it stood.
            avg(greatest(earlier_bytes - reusable_bytes, 0)) FILTER (changed IS NOT NULL) OVER own AS varying,
            CASE WHEN has_sessions AND previous_turn IS NOT NULL THEN previous_tokens
                WHEN changed IS NOT NULL THEN reusable_bytes * per_byte
                ELSE greatest(repeated_bytes, if(has_sessions, earlier_bytes - coalesce(varying, 0), 0))
                    * per_byte END.least(tokens) AS could,
            start_us - coalesce(previous_us, lag(start_us) OVER (own ORDER BY start_us)) AS pause_us
        FROM turns WINDOW own AS (PARTITION BY caller)),
    -- A worker that saw none of a session's earlier turns goes by what the others found for its tenant.
    faults AS (
        SELECT *, coalesce(fault, if(is_same AND earlier_bytes > 0, '', NULL)) AS found,
            coalesce(mode(found) FILTER (could - hit > {CACHE_BLOCK_TOKENS}) OVER own, mode(found) OVER own)
                AS usual_fault,
            coalesce(fault, if(is_same, '', usual_fault)) AS prompt_fault,
            coalesce(hit, CASE coalesce(prompt_fault, '') WHEN '' THEN could WHEN 'not_marked' THEN 0
                ELSE repeated_bytes * per_byte END) AS held,
            if(could - held > {CACHE_BLOCK_TOKENS} AND could >= is_hosted::INT * {_MIN_HOSTED_TOKENS}
                AND (previous_turn IS NOT NULL OR prompt_fault != '' OR could > {_BYTES_ERROR} * held)
                -- A session may well begin on a replica that has not seen its tenant yet.
                AND (earlier_bytes > 0 OR prompt_fault != '' OR has_sessions IS NOT TRUE),
                could - held, 0) AS missed
        FROM possible WINDOW own AS (PARTITION BY caller))
    SELECT raw_row, previous_turn, prompt_fault, held / tokens AS held_share, tokens AS prompt_tokens,
        is_hosted AND pause_us > {_LIFETIME_SECONDS}e6 AS has_expired,
        if(count(*) FILTER (missed > 0) OVER own >= {_MIN_MISSES}
            AND sum(missed) OVER own > {_MIN_MISSED_SHARE} * sum(tokens - held) OVER own, missed, 0) AS lost,
        -- Where the engine cannot be seen, a token costs what it adds to the wait on average.
        greatest(regr_slope(prefill + unsplit, tokens - held) FILTER (ttft > 0)
            OVER (PARTITION BY server, model), 0) AS token_seconds
    FROM faults WINDOW own AS (PARTITION BY caller)"""

# `served` with each miss's reason. `prompt_fault` is empty where the prompt is known to be unchanged.
# Routing is judged for a whole pool, since replicas that were inferred are wrong for some calls.
MISSES = """(
    SELECT turn.*, CASE WHEN turn.missed_tokens = 0 THEN NULL
        WHEN turn.prompt_fault != '' THEN turn.prompt_fault
        WHEN avg((turn.engine_id != previous.engine_id)::INT) FILTER (turn.missed_tokens > 0
            AND coalesce(turn.prompt_fault, '') = '') OVER (PARTITION BY turn.pool_id) > 0.5
            THEN 'other_replica'
        WHEN turn.has_expired THEN 'expired'
        WHEN turn.prompt_fault = '' AND previous.is_one_engine THEN 'evicted'
        ELSE 'unknown' END AS miss_reason
    FROM served AS turn LEFT JOIN served AS previous ON turn.previous_turn = previous.span_id)"""

BY_TENANT = f"""
    SELECT tenant_id, tenant, mode(miss_reason) AS reason, sum(missed_tokens)::BIGINT AS missed_tokens,
        sum(held_share * prompt_tokens) / sum(prompt_tokens) AS hit_rate,
        hit_rate + sum(missed_tokens) / sum(prompt_tokens) AS possible_hit_rate,
        count(cached_tokens) > 0 AS is_reported
    FROM {MISSES} WHERE counted GROUP BY tenant_id, tenant HAVING sum(missed_tokens) > 0
    ORDER BY missed_tokens DESC"""
