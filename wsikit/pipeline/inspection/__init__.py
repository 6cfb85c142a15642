"""The commands that only look: at a slide, a result, a model or this installation."""
