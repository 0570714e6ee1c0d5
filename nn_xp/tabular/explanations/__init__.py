"""Why a predictor answers as it does: Shapley values, against a made-up background."""
