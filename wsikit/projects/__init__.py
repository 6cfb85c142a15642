"""Named projects: the classes, slides, strokes, models and results of one study."""
