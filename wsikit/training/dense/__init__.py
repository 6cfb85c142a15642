"""Training a dense model on outlines or masks, and scoring it by Dice."""
