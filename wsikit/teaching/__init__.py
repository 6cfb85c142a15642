"""Teach a model by painting examples on slides, or group their tiles with no labels at all."""
