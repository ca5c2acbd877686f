"""Plans: a traced function as data, which a site runs without receiving Python code."""

from secagg.torch.plan.plan import Plan

__all__ = ["Plan"]
