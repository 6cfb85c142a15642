"""The statistics of scores and of survival: linear models, risk groups and hazard ratios."""
