"""Measuring a method's accuracy and cost: what `scaffold-cpu eval` does, from Python."""

from scaffold_cpu._pickles import publish

from .comparison import Comparison, Pair, compare
from .comparison import with_common_fingerprints as with_common_fingerprints
from .experiment import SAMPLES_IN_FLIGHT as SAMPLES_IN_FLIGHT
from .experiment import Report, evaluate
from .figures import CONFIDENCE as CONFIDENCE
from .figures import CurvePoint, Summary
from .grader import GRADER_NAMES as GRADER_NAMES
from .records import Result, Run, Sample, Trial
from .results_file import read_run
from .runner import Failure

__all__ = [
    "Comparison",
    "CurvePoint",
    "Failure",
    "Pair",
    "Report",
    "Result",
    "Run",
    "Sample",
    "Summary",
    "Trial",
    "compare",
    "evaluate",
    "read_run",
]

publish(globals())
