from ...run.metrics import LossFunction, Metrics, evaluate
