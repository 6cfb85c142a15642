"""The pixels that a model learns from: their scale, their random changes and their features."""
