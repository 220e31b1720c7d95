from ...run import _interrupt
