"""Plans: traced functions stored as data, so that a site can run one without receiving code."""

from secagg.torch.plan.plan import Plan

__all__ = ["Plan"]
