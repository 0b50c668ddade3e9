"""A model of a batching inference engine: what a step costs, how calls are scheduled, and a fit of both."""

from .cost import StepCost
from .run import Arrivals, RunTimes, run
from .scheduler import Job, Scheduler, SchedulerSettings

__all__ = ["Arrivals", "Job", "RunTimes", "Scheduler", "SchedulerSettings", "StepCost", "run"]
