"""Pure functions from a spec to names, commands, Dask resources and placement."""

from daskstack.plan.units import GroupPlan, SchedulerPlan, StackPlan, UnitPlan

__all__ = ["GroupPlan", "SchedulerPlan", "StackPlan", "UnitPlan"]
