"""A model of a batching inference engine: what a step costs, how calls are scheduled, and a fit of both."""

from .arrays import Array
from .calls import Arrivals, EngineCalls, joined
from .cost import StepCost
from .fitting.fit import MIN_CALLS, fit_engine
from .fitting.judge import MAX_ERROR, EngineFit, judge
from .fitting.stretches import CARRIED, sample_stretches
from .run import run
from .scheduler import Scheduler, SchedulerSettings
from .waiting import Job

__all__ = [
    "CARRIED",
    "MAX_ERROR",
    "MIN_CALLS",
    "Array",
    "Arrivals",
    "EngineCalls",
    "EngineFit",
    "Job",
    "Scheduler",
    "SchedulerSettings",
    "StepCost",
    "fit_engine",
    "joined",
    "judge",
    "run",
    "sample_stretches",
]
