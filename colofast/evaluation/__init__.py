"""Scores, the copy check and the downstream tests of a synthetic dataset, and their report."""

from colofast.evaluation.classifier import Classifier, train_classifier

__all__ = ["Classifier", "train_classifier"]
