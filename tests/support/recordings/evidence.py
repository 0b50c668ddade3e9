"""Take timing fields or token counts out of a recorded call, or speed it up."""

import copy
import json
import re

_TIMING_OBJECTS = ("metrics", "timings", "prompt_progress")  # vLLM's, then llama.cpp's
_OLLAMA_DURATIONS = ("total_duration", "load_duration", "prompt_eval_duration", "eval_duration")
_COUNTS = ("usage", "prompt_eval_count", "prompt_eval_cached_count", "eval_count")
_LLAMACPP_COUNTS = ("tokens_evaluated", "tokens_predicted", "tokens_cached")
_ANY_FIELD = re.compile("|".join(_TIMING_OBJECTS + _OLLAMA_DURATIONS + _COUNTS + _LLAMACPP_COUNTS))


def without_timings(call):
    """The call as from a server that reports no timing. `truth` stays."""
    return _edit_reply(call, lambda payload: _drop(payload, _TIMING_OBJECTS + _OLLAMA_DURATIONS))


def without_usage(call):
    """The call as if token counts had not been asked for. Counts inside timing objects stay."""
    call = _edit_reply(call, lambda payload: _drop(payload, _COUNTS + _LLAMACPP_COUNTS))
    call["request"].pop("stream_options", None)
    return call


def faster(call, speed):
    """The call on an engine `speed` times as fast: its times, its timing fields and its `truth`."""

    def scale(payload):
        for name in _OLLAMA_DURATIONS:
            if name in payload:
                payload[name] = round(payload[name] / speed)
        for figures in filter(None, map(payload.get, _TIMING_OBJECTS)):
            for name, value in figures.items():
                if value and name.endswith("_ms"):
                    figures[name] = value / speed
                elif value and name.endswith("_per_second"):
                    figures[name] = value * speed

    call = _edit_reply(call, scale)
    call["sent"] /= speed
    call["headers_at"] /= speed
    call["chunks"] = [[at / speed, text] for at, text in call["chunks"]]
    for phase in ("queue", "prefill", "decode"):
        if (call["truth"] or {}).get(phase):
            call["truth"][phase] /= speed
    return call


def _drop(payload, keys):
    for key in keys:
        payload.pop(key, None)


def _edit_reply(call, edit):
    """Copy the call, applying `edit` to each JSON object that can hold usage or timings."""
    call = copy.deepcopy(call | {"chunks": None}) | {"chunks": call["chunks"]}
    chunks, unfinished = [], ""
    for position, (at, text) in enumerate(call["chunks"], start=1):
        text, unfinished = unfinished + text, ""
        if position < len(call["chunks"]):
            # A line that was split between reads can only be edited whole, so it moves to the later read.
            finished, newline, unfinished = text.rpartition("\n")
            text = finished + newline
        lines, after_dropped = [], False
        for line in text.split("\n"):
            edited = _edit_line(line, edit)
            if edited is not None and (line or not after_dropped):
                lines.append(edited)
            after_dropped = edited is None
        if text := "\n".join(lines):
            chunks.append([at, text])
    call["chunks"] = chunks
    return call


def _edit_line(line, edit):
    """The edited line, or None for a chunk that was only there to carry what has been removed."""
    prefix = "data: " if line.startswith("data: ") else ""
    if not line.startswith(prefix + "{") or not _ANY_FIELD.search(line):
        return line
    before, payload = json.loads(line[len(prefix) :]), json.loads(line[len(prefix) :])
    # The Responses and Messages APIs put their figures one level down.
    for part in (payload, payload.get("response"), payload.get("message")):
        if isinstance(part, dict):
            edit(part)
    if payload == before:
        return line
    if payload.get("choices") == [] and not any(key in payload for key in ("usage", *_TIMING_OBJECTS)):
        return None
    return prefix + json.dumps(payload, separators=(",", ":"), ensure_ascii=False)
