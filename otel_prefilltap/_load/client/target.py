"""A server made ready to measure: its model is chosen and warm, and we know how it counts tokens."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from ..._names import PREFILL, QUEUE, UNKNOWN
from ..._phases.breakdown import Breakdown
from ..._process import clock
from ..._providers import hosted_provider
from ..._show.status import progress, warn
from ..._text import listed
from ..._types import Json
from .discovery import engine_version, list_models
from .errors import LoadError
from .prompts import SIZING_WORDS, Prompts
from .sender import ChatSender, Sent

TOLERANCE = 0.05  # of a prompt's length
WARM_UP_OUTPUT_TOKENS = 4
_SERVING_ANY_NAME = ("llama.cpp", "sglang", "tgi")  # they answer whatever model is asked for
_MAX_NAMED = 8
_RETRY_PAUSES = (0.1, 0.5)  # seconds
_CALIBRATION_SHARES = (1, 0.25, 0.5, 1, 0.125, 0.5, 1, 0.25)  # of the longest calibration prompt
_MIN_CALIBRATION_TOKENS, _MAX_CALIBRATION_TOKENS = 128, 512  # of that prompt
_CALIBRATION_SECONDS = 30.0  # after which a slow server gets no more such calls


@dataclass
class Target:
    sender: ChatSender
    model: str
    prompts: Prompts = field(default_factory=Prompts)
    served_model: str | None = None  # where the engine takes any name, and has another
    engine: str | None = None
    version: str | None = None
    reports_timing: bool = False
    warm_up_calls: int = 0  # all that were not measured
    calibration_calls: int = 0

    @property
    def facts(self) -> Json:
        """What every result says of the server, and of the calls that it leaves out."""
        return {
            "model": self.served_model or self.model,
            "engine": self.engine,
            "engine_version": self.version,
            "warm_up_calls": self.warm_up_calls,
        }

    async def send(self, input_tokens: int, output_tokens: int, *, export: bool = True) -> Sent:
        """A call with a fresh prompt. It has failed if the server did not read all of that."""
        prompt = self.prompts.make(input_tokens)
        call, error = await self.sender.send(self.model, prompt, output_tokens, export=export)
        return Sent(call, error or self._cut_short(call, input_tokens))

    async def warm_up(self, input_tokens: int, output_tokens: int = WARM_UP_OUTPUT_TOKENS) -> Breakdown:
        """A call that is in no trace. Raises `LoadError` if no call of this size can succeed."""
        self.warm_up_calls += 1
        call, error = await self.send(input_tokens, output_tokens, export=False)
        if (error := self._cut_short(call, input_tokens) or error) and error.is_permanent:
            raise error
        return call

    async def calibrate(self, input_tokens: int) -> None:
        """Show the estimator what prefill costs, by lone calls of several sizes, unless the server says."""
        if self.reports_timing:
            return
        longest = min(max(input_tokens, _MIN_CALIBRATION_TOKENS), _MAX_CALIBRATION_TOKENS)
        deadline = clock() + _CALIBRATION_SECONDS
        splits = 0
        with progress("Calibrating"), suppress(LoadError):  # the measured calls may be smaller, and succeed
            for share in _CALIBRATION_SHARES:
                self.calibration_calls += 1
                splits += (await self.warm_up(round(longest * share))).source != UNKNOWN
                if splits == 2 or clock() > deadline:
                    break
        warn(
            f"The server reports no timing, so {self.calibration_calls} small extra calls were sent to "
            "calibrate the split between queue and prefill."
        )

    def _cut_short(self, call: Breakdown, input_tokens: int) -> LoadError | None:
        """Ollama cuts a prompt to its context, and answers as if all were well."""
        counted = call.reply.input_tokens
        if not (self.prompts.is_calibrated and counted) or counted >= input_tokens * (1 - TOLERANCE) - 8:
            return None
        return LoadError(
            f"The prompt is too long for the server, which read only {counted:,} of {input_tokens:,} tokens.",
            "too_long",
        )


async def prepare(sender: ChatSender, model: str | None) -> Target:
    """Make two small calls, which load the model too. Raises `LoadError` if the server cannot be measured."""
    try:
        await sender.address.client().aclose()
    except (ImportError, OSError, ValueError) as error:
        raise LoadError(f"The proxy or SSL_CERT_FILE of the environment cannot be used: {error}") from None
    target = Target(sender, model or await _choose_model(sender))
    short, long = [await _sizing_call(target, words) for words in SIZING_WORDS]
    target.prompts.calibrate(short.reply.input_tokens, long.reply.input_tokens)
    target.engine = long.reply.engine
    target.reports_timing = not long.reported.keys().isdisjoint((QUEUE, PREFILL))
    target.version = await engine_version(sender.address, target.engine)
    if not target.prompts.is_calibrated:
        warn("The server's token counts are missing or do not follow the prompt, so a length is in words.")
    if target.engine in _SERVING_ANY_NAME and long.reply.model not in (None, target.model):
        warn(f"The server answers with the model {long.reply.model!r}, not {target.model!r}.")
        target.served_model = long.reply.model
    return target


async def _choose_model(sender: ChatSender) -> str:
    address = sender.address
    try:
        models = await list_models(address)
    except LoadError as error:
        if error.kind not in ("url", "rejected"):
            raise
        models = []
    if not models:
        raise LoadError(f"{address} lists no models. Check the base URL, or give --model.", "model")
    if len(models) > 1:
        if hosted_provider(address.server[0]):  # where a guess costs money
            raise LoadError(f"Choose a --model. {address} serves {listed(models, _MAX_NAMED)}.", "model")
        warn(
            f"Using the first of the server's models: {listed(models, _MAX_NAMED)}. --model chooses another."
        )
    return models[0]


async def _sizing_call(target: Target, words: int) -> Breakdown:
    for pause in (*_RETRY_PAUSES, None):  # a server that fails now and then can still be measured
        target.warm_up_calls += 1
        prompt = target.prompts.of_words(words)
        call, error = await target.sender.send_dropping_rejected_fields(
            target.model, prompt, WARM_UP_OUTPUT_TOKENS
        )
        if error is None or error.kind == "empty":  # a model that reasons may show nothing in so few tokens
            return call
        if pause is None or error.is_permanent or call.total >= target.sender.timeout:
            break
        await asyncio.sleep(pause)
    assert error is not None
    if error.kind in ("model", "url"):
        with suppress(LoadError):
            models = await list_models(target.sender.address)
            if models and target.model not in models:
                served = f"does not serve the model {target.model!r}. It serves {listed(models, _MAX_NAMED)}."
                error = LoadError(f"{target.sender.address} {served}", "model")
    raise error
