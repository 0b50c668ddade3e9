"""Continuous batching, as vLLM does it. llama.cpp and Ollama are the same with few slots.

Each step has a budget of tokens. Every decoding call takes one; prompts under way take what is left, in
chunks; then waiting calls are admitted while budget, a slot and KV cache for their whole prompt remain. A
call's first token comes at the end of the step that finishes its prompt. An engine that schedules ahead plans
each step as the one before it starts, so it learns of arrivals and of freed slots one step late. A prompt
takes up KV cache only chunk by chunk, so those under way can outgrow it. The call that was admitted last is
then preempted, and starts again. Decoding alone never causes that.

There are two other orders of work. SGLang puts prefill first: while any prompt can be computed, steps hold
only prompts, and every stream waits. And Dynamo or llm-d give prompts to workers of their own, whose steps
run beside the streams'. A finished prompt then joins the next step that decodes, and no stream ever waits.

Decoding calls are kept as a count, a sum of contexts and the step at which each ends. So a step's work does
not grow with the batch, and a run of steps that only decode is taken in one jump.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import ceil, inf, isnan

from .cost import StepCost
from .waiting import Job, Waiting

# Arrives when a prefill worker's step ends, so that no jump passes that moment.
_STEP_END = Job(0, 0, ended_at=0)


@dataclass(frozen=True)
class SchedulerSettings:
    """None is no limit."""

    token_budget: int | None = None  # --max-num-batched-tokens
    slots: int | None = None  # --max-num-seqs
    ahead: bool = False  # --async-scheduling
    chunk_cap: int | None = None  # --long-prefill-token-threshold, which spares a call that is alone
    kv_tokens: int | None = None
    prefill_first: bool = False  # SGLang, without --enable-mixed-chunk
    prefill_workers: int = 0  # that only compute prompts; with any, `ahead` and `prefill_first` are off
    fair: bool = False  # admit by tokens served to each tenant, and not by priority and arrival
    low_priority: frozenset[int] = frozenset()  # tenants that are admitted only when no other is waiting
    tenant_limits: Mapping[int, int] = field(default_factory=dict)  # calls at once; the rest wait outside

    def __post_init__(self) -> None:
        for name in ("ahead", "prefill_first") if self.prefill_workers else ():
            object.__setattr__(self, name, False)

    @property
    def mixes(self) -> bool:
        """Whether prompts and streams share steps."""
        return not (self.prefill_first or self.prefill_workers)


class Scheduler:
    """Submit calls, now or for later, and call `step` while it is `busy`. Times are on the caller's clock."""

    def __init__(self, cost: StepCost, settings: SchedulerSettings) -> None:
        self._cost = cost
        self._settings = settings
        self._order = count()  # breaks ties in the heaps
        self._arriving: list[tuple[float, int, Job]] = []
        self._leaving: list[tuple[float, int, Job]] = []
        self._held: defaultdict[int, deque[Job]] = defaultdict(deque)
        self._within_limit: defaultdict[int, set[Job]] = defaultdict(set)  # both by tenant
        self._waiting = Waiting(settings.fair, settings.low_priority)
        self._preempted: list[Job] = []  # these go before the other waiting calls, the last first
        self._waiting_count = 0
        self._prefilling: list[Job] = []
        self._decoding: list[tuple[int, int, Job]] = []  # by the step that gives each its last token
        self._context = 0.0  # of the decoding calls
        self._shared = 0.0  # of the running calls' tokens, those that take no KV cache of their own
        self._steps = 0
        self.last_step_at = -inf  # when the last step began
        self.is_pausing = False  # the last step held only prompts
        self._ended: list[Job] = []  # in the last step
        # For each prefill worker: when its step ends, and its prompts.
        self._free_at = [-inf] * settings.prefill_workers
        self._apart: list[list[Job]] = [[] for _ in self._free_at]
        self._elsewhere = 0  # prompts that hold a slot, besides those of the worker being filled

    @property
    def busy(self) -> bool:
        return bool(self._decoding or self._arriving or self._prefilling or self._waiting_count)

    def given_a_token(self) -> list[Job]:
        """The calls that get a token at the end of the last step, unless it `is_pausing`."""
        return [job for job in self._ended if job.output] + [job for _, _, job in self._decoding]

    def submit(self, job: Job, at: float) -> None:
        heappush(self._arriving, (at + self._cost.delay_of(job), next(self._order), job))

    def cancel(self, job: Job, at: float) -> None:
        """The client hangs up at this time, unless the call has ended by then."""
        heappush(self._leaving, (at, next(self._order), job))

    def step(self, now: float, *, jump: bool = False) -> float:
        """Run the next step, from `now` or the next arrival, and return when it ends.

        With `jump`, also run the steps after it that would do just the same.
        """
        arriving, leaving, decoding = self._arriving, self._leaving, self._decoding
        known_at = now
        if not (decoding or self._prefilling):
            self._ended = []
            if arriving and (not self._waiting_count or max(self._free_at, default=now) > now):
                now = known_at = max(now, arriving[0][0])
        elif self._settings.ahead:
            known_at = self.last_step_at
        while leaving and leaving[0][0] <= known_at:
            left_at, _, job = heappop(leaving)
            self._drop(job, left_at)
        ready_at = self.last_step_at
        while arriving and arriving[0][0] <= known_at:
            ready_at, _, job = heappop(arriving)
            self._enqueue(job)

        tokens = pairs = 0.0
        if self._apart:
            self._prefill_apart(max(ready_at, self.last_step_at), now)
        elif self._prefilling or self._waiting_count:
            tokens, pairs = self._fill(now)
        has_prompts = self._prefilling if self._apart else tokens
        decodes = len(decoding)
        steps = 1
        if not (has_prompts or decodes):
            self._ended = []
            self.last_step_at = now
            return now
        self.is_pausing = self._settings.prefill_first and tokens > 0
        load = (0, 0.0) if self.is_pausing else (decodes, self._context)
        seconds: float = self._cost.step(tokens, pairs, *load)
        if jump and not has_prompts and not (self._waiting_count and self._ended):
            steps = decoding[0][0] - self._steps
            news_at = arriving[0][0] if arriving else inf
            if leaving and leaving[0][0] < news_at:
                news_at = leaving[0][0]
            if news_at < now + steps * seconds:
                steps = min(steps, max(0, ceil((news_at - now) / seconds)) + self._settings.ahead) or 1
            seconds += self._cost.per_context * decodes * (steps - 1) / 2  # the mean, as contexts grow
        now += steps * seconds
        self.last_step_at = now - seconds
        if not self.is_pausing:
            self._steps += steps
            self._context += decodes * steps
        self._ended = []
        if has_prompts:
            self._give_first_tokens(now)
        while decoding and decoding[0][0] <= self._steps:
            job = heappop(decoding)[2]
            self._context -= job.prompt + (job.output or 1)
            self._shared -= job.shared
            self._ended.append(job)
            self._end(job, now)
        return now

    def _enqueue(self, job: Job) -> None:
        if job.ended_at < inf:
            return
        if job.tenant in self._settings.tenant_limits:
            if len(self._within_limit[job.tenant]) >= self._settings.tenant_limits[job.tenant]:
                self._held[job.tenant].append(job)
                return
            self._within_limit[job.tenant].add(job)
        self._waiting.add(job)
        self._waiting_count += 1

    def _prefill_apart(self, start: float, now: float) -> None:
        """Start a step on each prefill worker that is free. Only the prompts that they finished stay here."""
        finished = []
        for worker, jobs in enumerate(self._apart):
            if self._free_at[worker] <= now and (jobs or self._waiting_count):
                finished += [job for job in jobs if job.is_computed]
                self._prefilling = self._apart[worker] = [job for job in jobs if not job.is_computed]
                self._elsewhere = len(finished) + sum(map(len, self._apart)) - len(self._prefilling)
                tokens, pairs = self._fill(start)
                if tokens:
                    self._free_at[worker] = start + self._cost.step(tokens, pairs, 0, 0)
                    heappush(self._arriving, (self._free_at[worker], next(self._order), _STEP_END))
        self._prefilling = finished

    def _fill(self, now: float) -> tuple[float, float]:
        """Give out the step's budget to prompts. Returns their tokens and attention pairs."""
        settings = self._settings
        prefilling = self._prefilling
        budget = (settings.token_budget or inf) - len(self._decoding) * settings.mixes
        cap = settings.chunk_cap or inf
        if len(self._decoding) + len(prefilling) + self._waiting_count == 1:
            cap = inf
        free_kv = self._free_kv_tokens(settings.kv_tokens) if settings.kv_tokens else inf
        tokens = pairs = 0.0
        position = 0
        may_admit = True
        while tokens < budget:
            if position == len(prefilling):
                if not (may_admit and self._waiting_count and self._admit(now, free_kv)):
                    break
                free_kv -= prefilling[-1].computed - prefilling[-1].shared
            job = prefilling[position]
            chunk = min(job.prompt - job.computed, budget - tokens, cap)
            is_short = chunk > free_kv and not self._apart  # a prefill worker has a KV cache of its own
            if is_short and (newest := self._newest_to_preempt()):
                free_kv += self._preempt(newest)
                may_admit = False
            elif is_short and self._decoding:
                break
            else:
                position, tokens, free_kv = position + 1, tokens + chunk, free_kv - chunk
                pairs += chunk * (job.computed + chunk / 2)
                job.computed += chunk
        return tokens, pairs

    def _free_kv_tokens(self, size: int) -> float:
        held = self._context + sum(job.computed for job in self._prefilling)
        return size - held + self._shared - self._settings.ahead * sum(job.prompt for job in self._ended)

    def _admit(self, now: float, free_kv: float) -> bool:
        settings = self._settings
        while (job := self._preempted[-1] if self._preempted else self._waiting.peek()).ended_at < inf:
            self._take_next()  # it was cancelled as it waited
            if not self._waiting_count:
                return False
        running = len(self._decoding) + len(self._prefilling) + self._elsewhere
        slots_taken = running + settings.ahead * len(self._ended)
        if running and (job.prompt - job.shared > free_kv or slots_taken >= (settings.slots or inf)):
            return False
        self._take_next()
        if isnan(job.started_at):
            job.started_at = now
        job.computed = min(job.computed, job.prompt - 1)  # the last token is computed even if it is cached
        job.admission = next(self._order)
        self._prefilling.append(job)
        self._shared += job.shared
        return True

    def _take_next(self) -> None:
        (self._preempted or self._waiting).pop()
        self._waiting_count -= 1

    def _newest_to_preempt(self) -> Job | None:
        """The running call that was admitted last, unless that is the only prompt under way."""
        running = [self._prefilling[-1], *(job for _, _, job in self._decoding)]
        newest = max(running, key=lambda job: job.admission)
        return None if newest is self._prefilling[0] else newest

    def _preempt(self, job: Job) -> float:
        """Send a call back to the front of the queue. Returns the tokens that this frees."""
        if job is self._prefilling[-1]:
            self._prefilling.pop()
            self._shared -= job.shared
        else:  # what it has generated is computed again, as part of its prompt
            generated = self._stop_decoding(job)
            job.computed = job.prompt = job.prompt + generated
            job.output -= generated
        freed = job.computed - job.shared
        job.computed = job.shared
        self._preempted.append(job)
        self._waiting_count += 1
        return freed

    def _stop_decoding(self, job: Job) -> int:
        """Returns the tokens that it has generated."""
        generated = 1 + self._steps - job.first_step
        self._context -= job.prompt + generated
        self._decoding[:] = sorted(entry for entry in self._decoding if entry[2] is not job)
        self._shared -= job.shared
        return generated

    def _give_first_tokens(self, now: float) -> None:
        unfinished = []
        for job in self._prefilling:
            if not job.is_computed:
                unfinished.append(job)
                continue
            job.first_step = self._steps
            if isnan(job.first_token_at):  # else it was preempted
                job.first_token_at = now
            self._context += job.prompt + 1
            heappush(self._decoding, (self._steps + (job.output or 1) - 1, next(self._order), job))
        self._prefilling = unfinished

    def _drop(self, job: Job, at: float) -> None:
        if job.ended_at < inf:
            return
        if jobs := next((jobs for jobs in (self._prefilling, *self._apart) if job in jobs), None):
            jobs.remove(job)
            self._shared -= job.shared
        elif not isnan(job.first_token_at) and job not in self._preempted:
            self._stop_decoding(job)
        self._end(job, at)

    def _end(self, job: Job, at: float) -> None:
        job.ended_at = at
        if job in self._within_limit.get(job.tenant, ()):
            self._within_limit[job.tenant].remove(job)
            held = self._held[job.tenant]
            while held and held[0].ended_at < inf:
                held.popleft()
            if held:
                self.submit(held.popleft(), at)
