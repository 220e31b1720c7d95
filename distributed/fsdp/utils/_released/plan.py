from ..run.plan import Plan, describe, make_plan
