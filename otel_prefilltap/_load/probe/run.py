"""Send a probe's calls, one after another, and show what came of them."""

from dataclasses import dataclass
from functools import partial

from ..._show.status import progress
from ..._text import BYTES_PER_TOKEN
from ..client.target import Target
from ..figures.tally import Tally
from ..session import ServerOptions, run_load
from .summary import print_summary, summarise


@dataclass(frozen=True, kw_only=True)
class ProbeOptions(ServerOptions):
    prompt: str | None
    input_length: int
    output_length: int
    samples: int
    network_rtt_ms: float | None


def run_probe(options: ProbeOptions) -> None:
    prompt = options.prompt
    lengths = (options.input_length, options.output_length)

    async def probe(target: Target) -> None:
        tally, sender, send = Tally(), target.sender, partial(target.send, *lengths)
        await target.calibrate(len(prompt) // BYTES_PER_TOKEN if prompt else options.input_length)
        if prompt:
            sender.allow_short_replies()
            send = partial(sender.send, target.model, prompt, options.output_length)
        if options.network_rtt_ms is not None:
            sender.round_trip = options.network_rtt_ms / 1000
        await sender.open_connections(1)
        try:
            with progress("Probing", options.samples) as bar:
                await tally.run_closed_loop(send, bar.advance, 1, options.samples)
        finally:
            if tally.succeeded:
                summary = summarise(target, tally, *lengths, own_prompt=bool(prompt))
                options.show(summary, partial(print_summary, summary))
        tally.require_success()

    run_load(options, probe)
