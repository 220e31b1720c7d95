from ...run.stopping import DEFAULT_TIMEOUT, Watch, bound_collectives, set_timeout
