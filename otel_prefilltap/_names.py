"""Every span, attribute, event and metric name, spelled once for those who write and those who read them.

Durations are float seconds. What is not known is absent. `docs/reference.md` explains each name.
"""

SCOPE = "otel_prefilltap"
VERSION = "0.3.0"
LOAD_SERVICE = "prefilltap"  # the `service.name` of probe, sweep and replay

# Child spans, in the order in which they tile their parent.
POOL_WAIT = "pool_wait"
NETWORK = "network"
QUEUE = "queue"
PREFILL = "prefill"
DECODE = "decode"
SERVER = "server"
PHASES = (POOL_WAIT, NETWORK, QUEUE, PREFILL, DECODE, SERVER)
MAIN_PHASES = (NETWORK, QUEUE, PREFILL, DECODE)  # shown even where they took no time
UNSPLIT = "unsplit"  # in place of queue and prefill, for a wait whose SOURCE is unknown. It is no span.
LAG = "client_lag"  # a child that is no phase: before the request left, or after the reply had come

# Values of OUTCOME. No span has RUNNING: a report gives it to the calls that IN_FLIGHT_SPAN lists.
OK = "ok"
ERROR = "error"
CANCELLED = "cancelled"
TRUNCATED = "truncated"
RUNNING = "running"

# Values of SOURCE, best evidence first. No span has FROM_MODEL: a report's own split does.
FROM_MODEL = "model"
FROM_SERVER = "server"
FROM_FIRST_BYTE = "first_byte"
ESTIMATED = "estimated"
UNKNOWN = "unknown"
SOURCES = (FROM_SERVER, FROM_FIRST_BYTE, ESTIMATED, UNKNOWN)  # of spans

# OpenTelemetry's conventions.
OPERATION = "gen_ai.operation.name"
PROVIDER = "gen_ai.provider.name"
REQUEST_MODEL = "gen_ai.request.model"
REQUEST_STREAM = "gen_ai.request.stream"
REQUEST_MAX_TOKENS = "gen_ai.request.max_tokens"
REQUEST_TEMPERATURE = "gen_ai.request.temperature"
REQUEST_TOP_P = "gen_ai.request.top_p"
REQUEST_SEED = "gen_ai.request.seed"
REQUEST_CHOICES = "gen_ai.request.choice.count"
RESPONSE_ID = "gen_ai.response.id"
RESPONSE_MODEL = "gen_ai.response.model"
FINISH_REASONS = "gen_ai.response.finish_reasons"
TIME_TO_FIRST_CHUNK = "gen_ai.response.time_to_first_chunk"
INPUT_TOKENS = "gen_ai.usage.input_tokens"
OUTPUT_TOKENS = "gen_ai.usage.output_tokens"
CACHED_TOKENS = "gen_ai.usage.cache_read.input_tokens"
CACHE_WRITE_TOKENS = "gen_ai.usage.cache_write.input_tokens"
REASONING_TOKENS = "gen_ai.usage.reasoning.output_tokens"
SERVER_ADDRESS = "server.address"
SERVER_PORT = "server.port"
STATUS_CODE = "http.response.status_code"
RESEND_COUNT = "http.request.resend_count"
REQUEST_BYTES = "http.request.body.size"
RESPONSE_HEADER = "http.response.header."  # + the name of a timing header
ERROR_TYPE = "error.type"
# Of the resource. They are spelled here so that a report need not import the SDK.
SERVICE_NAME = "service.name"
HOST_NAME = "host.name"

# Ours. Only a parent span has OUTCOME, so it is what finds our calls among other spans.
OUTCOME = "prefilltap.outcome"
TENANT = "prefilltap.tenant"
SOURCE = "prefilltap.source"
ENGINE = "prefilltap.engine"
DURATION = {phase: f"prefilltap.{phase}.duration" for phase in (*PHASES, UNSPLIT)}
REPLICA = "prefilltap.replica"
REQUEST_ID = "prefilltap.request_id"
CACHE = "prefilltap.cache."  # + a field of `Reuse`
REUSABLE_TOKENS = "prefilltap.cache.reusable_tokens"
PROVIDER_MISS_REASON = "prefilltap.cache.provider_reason"
# How much later this process made a call's first token or its end, and the parts before two moments.
CLIENT_LAG = "prefilltap.client_lag.duration"
LAG_BEFORE_SEND = "prefilltap.client_lag.before_send"
LAG_BEFORE_FIRST_TOKEN = "prefilltap.client_lag.before_first_token"
# On an SDK's retry: the span id of the first attempt, and the time from its start to this one's.
RETRY_OF = "prefilltap.retry.of"
RETRY_ELAPSED = "prefilltap.retry.elapsed"
RTT = "prefilltap.network.rtt"
TTFT = "prefilltap.ttft"
TIME_TO_FIRST_ANSWER = "prefilltap.time_to_first_answer"
TPOT = "prefilltap.tpot"
CHUNK_INTERVAL = "prefilltap.chunk_interval"
CHUNKS = "prefilltap.chunks"
LONGEST_GAP = "prefilltap.longest_gap"
STALL_COUNT = "prefilltap.stall.count"
STALL_DURATION = "prefilltap.stall.duration"
DEFERRED = "prefilltap.deferred"
BUFFERED = "prefilltap.buffered"
SLOW_READER = "prefilltap.slow_reader"
UNREAD = "prefilltap.unread.duration"
REPORTED = "prefilltap.reported."  # + what the figure covers: queue, prefill, decode, load, ...
DRAFTED_TOKENS = "prefilltap.speculative.drafted_tokens"
ACCEPTED_TOKENS = "prefilltap.speculative.accepted_tokens"
ACCEPTANCE_RATE = "prefilltap.speculative.acceptance_rate"
# Calls are numbered from 1 within a sequence (one per process), sampled or not, so that a reader can tell
# what share of them it has.
SEQUENCE_ID = "prefilltap.sequence.id"
SEQUENCE_NUMBER = "prefilltap.sequence.number"

# Events. A stall is dated at the start of the gap, is on `decode`, and has STALL_DURATION.
STALL_EVENT = "stall"
UNSPLIT_EVENT = "includes any queueing"
UNMEASURED_EVENT = "not measured"
MODEL_LOAD_EVENT = "model load"

# A span in a trace of its own that lists calls under way, as of its end. Each is an event, dated at the
# call's start, with the call's ids and a few of the attributes that its span would have if it ended then.
# A call is listed at this age, which most do not reach, and again each time that its age doubles.
FIRST_LISTING_SECONDS = 10.0
IN_FLIGHT_SPAN = "calls in flight"
IN_FLIGHT_COUNT = "prefilltap.in_flight.count"
RUNNING_EVENT = "running"
CALL_TRACE_ID = "prefilltap.call.trace_id"
CALL_SPAN_ID = "prefilltap.call.span_id"

# Metrics. TTFT, TPOT, CHUNK_INTERVAL and CLIENT_LAG name histograms too.
PHASE_DURATION = "prefilltap.phase.duration"
REQUESTS = "prefilltap.requests"
PROMPT_TOKENS = "prefilltap.prompt_tokens"
CACHE_RESULT = "prefilltap.cache.result"
IN_FLIGHT = "prefilltap.calls_in_flight"
PHASE = "prefilltap.phase"
OVERFLOW = "__overflow__"
