"""A model of a batching inference engine: what a step costs, how calls are scheduled, and a fit of both."""

from .arrays import Array
from .cost import StepCost
from .fitting.fit import MAX_ERROR, MIN_CALLS, EngineFit, fit_engine, judge
from .fitting.observed import CARRIED, EngineCalls, joined, sample_stretches, stretches_from
from .fitting.search import resized
from .fitting.split import split_waits
from .run import Arrivals, RunTimes, run
from .scheduler import Job, Scheduler, SchedulerSettings

__all__ = [
    "CARRIED",
    "MAX_ERROR",
    "MIN_CALLS",
    "Array",
    "Arrivals",
    "EngineCalls",
    "EngineFit",
    "Job",
    "RunTimes",
    "Scheduler",
    "SchedulerSettings",
    "StepCost",
    "fit_engine",
    "joined",
    "judge",
    "resized",
    "run",
    "sample_stretches",
    "split_waits",
    "stretches_from",
]
