"""Measuring a method's accuracy and cost: what `scaffold-cpu eval` does, from Python."""

from scaffold_cpu._pickles import publish

from .comparison import Comparison, Pair, TableRow, compare
from .comparison import with_common_fingerprints as with_common_fingerprints
from .experiment import Sweep, evaluate
from .figures import CONFIDENCE as CONFIDENCE
from .figures import CurvePoint, Summary
from .fitting import Fit, fit
from .grader import GRADER_NAMES as GRADER_NAMES
from .plan import SAMPLES_IN_FLIGHT as SAMPLES_IN_FLIGHT
from .plan import Report
from .records import Result, Run, Sample, Trial
from .results_file import read_run
from .results_file import read_runs as read_runs
from .runner import Failure
from .writing import export, write_table
from .writing import table_writer as table_writer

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
    "Sweep",
    "TableRow",
    "Trial",
    "compare",
    "evaluate",
    "export",
    "fit",
    "read_run",
    "write_table",
]

publish(globals())
