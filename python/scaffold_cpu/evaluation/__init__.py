"""Measuring a method's accuracy and cost: what `scaffold-cpu eval` does, from Python."""

from scaffold_cpu._pickles import publish

from .comparison import Comparison, Pair, compare
from .comparison import with_common_fingerprints as with_common_fingerprints
from .experiment import SAMPLES_IN_FLIGHT as SAMPLES_IN_FLIGHT
from .experiment import Report, evaluate
from .figures import CONFIDENCE as CONFIDENCE
from .figures import CurvePoint, Summary
from .fitting import Fit, fit
from .grader import GRADER_NAMES as GRADER_NAMES
from .records import Result, Run, Sample, Trial
from .results_file import read_run
from .results_file import read_runs as read_runs
from .runner import Failure

__all__ = [
    "Comparison",
    "CurvePoint",
    "Failure",
    "Fit",
    "Pair",
    "Report",
    "Result",
    "Run",
    "Sample",
    "Summary",
    "Trial",
    "compare",
    "evaluate",
    "fit",
    "read_run",
]

publish(globals())
