from ...run.plan import unit_weights
