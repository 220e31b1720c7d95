from ...run.launching import join
