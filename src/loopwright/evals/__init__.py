"""Eval cases, which specify what an agent should do, and their runner. Start at runner.py."""

from loopwright.evals.cases import Fixture
from loopwright.evals.from_run import case_from_run
from loopwright.evals.report import Report
from loopwright.evals.runner import run_cases

__all__ = ["Fixture", "Report", "case_from_run", "run_cases"]
