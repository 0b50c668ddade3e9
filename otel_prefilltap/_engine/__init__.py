"""A model of a batching inference engine: what a step costs, how calls are scheduled, and a fit of both."""

from .arrays import Array
from .cost import StepCost
from .fit import MAX_ERROR, MIN_CALLS, EngineFit, fit_engine, judge
from .observed import CARRIED, EngineCalls, joined, sample_stretches, stretch
from .run import Arrivals, RunTimes, run
from .scheduler import Job, Scheduler, SchedulerSettings
from .search import resized
from .split import split_waits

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
    "stretch",
]
