from ...run.cpu import tune_for_cpu

tune = tune_for_cpu
