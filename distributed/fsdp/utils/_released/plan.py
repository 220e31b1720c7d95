from ..run.plan import Plan, make_plan
from .run.plan import describe
