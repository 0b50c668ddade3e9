"""The table of small apps that must not notice us. `runner.Scenario` explains the columns."""

from . import exits, footprint, forks, loops, mocks, settings, signals

SCENARIOS = [
    scenario
    for topic in (signals, exits, forks, loops, mocks, footprint, settings)
    for scenario in topic.SCENARIOS
]
