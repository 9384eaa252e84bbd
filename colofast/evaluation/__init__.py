"""Scores, the copy check and the downstream tests of a synthetic dataset, and their report."""

from colofast.copying import CopyCheck, check_copies
from colofast.evaluation.classifier import Classifier, train_classifier
from colofast.evaluation.metrics import frechet_distance, inception_score
from colofast.evaluation.report import write_report
from colofast.evaluation.results import Evaluation
from colofast.evaluation.run import evaluate
from colofast.evaluation.segmenter import UNet, train_segmenter
from colofast.options.evaluation import EvaluationOptions

__all__ = [
    "Classifier",
    "CopyCheck",
    "Evaluation",
    "EvaluationOptions",
    "UNet",
    "check_copies",
    "evaluate",
    "frechet_distance",
    "inception_score",
    "train_classifier",
    "train_segmenter",
    "write_report",
]
