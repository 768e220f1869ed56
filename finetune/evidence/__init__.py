"""What held-out records show: confidence intervals, paired tests, and a run's best step."""
