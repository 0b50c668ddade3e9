"""A model of a batching inference engine: what a step costs, how calls are scheduled, and a fit of both."""

from .cost import Array, StepCost
from .fit import MIN_CALLS, EngineFit, fit_engine, judge, resized
from .observed import CARRIED, EngineCalls, sample_stretches
from .run import Arrivals, RunTimes, run
from .scheduler import Job, Scheduler, SchedulerSettings
from .split import split_waits

__all__ = [
    "CARRIED",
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
    "judge",
    "resized",
    "run",
    "sample_stretches",
    "split_waits",
]
