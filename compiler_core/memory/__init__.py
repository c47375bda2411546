"""Predicts a step's memory and cost, and searches for a plan that fits."""
