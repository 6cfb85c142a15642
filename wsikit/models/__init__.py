"""Model cards, backbones and heads."""
