"""The results of one agent on a cases file, as text, JSON and JUnit XML."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from pydantic.alias_generators import to_camel

from loopwright.evals.cases import Budget
from loopwright.evals.judging import EvalUsage
from loopwright.evals.trial import Trial


@dataclass(frozen=True, repr=False)
class Report:
    label: str
    budget: Budget
    trials: Sequence[Trial]
    """In the order of the file, with a case's repeats together."""

    @property
    def passes(self) -> int:
        return sum(trial.passed for trial in self.trials)

    @property
    def passed(self) -> bool:
        return self.passes == len(self.trials)

    @property
    def pass_rate(self) -> float:
        return self.passes / len(self.trials)

    @property
    def per_success(self) -> EvalUsage | None:
        """The total usage, failed trials included, divided by the number of passes."""
        if not self.passes:
            return None
        total = EvalUsage.from_results([result for trial in self.trials for result in trial.results])
        return EvalUsage(*(used and used / self.passes for used in vars(total).values()))

    def to_dict(self) -> dict[str, Any]:
        per_success = self.per_success
        return {
            "label": self.label,
            "passes": self.passes,
            "passRate": self.pass_rate,
            "perSuccess": per_success and _camelize_keys(vars(per_success)),
            "budget": _camelize_keys(self.budget.model_dump()),
            "trials": [_serialize_trial(trial) for trial in self.trials],
        }

    def __repr__(self) -> str:
        return f"<Report: {self.label} passed {self.passes} of {len(self.trials)}>"

    def __str__(self) -> str:
        """List the failures, for use as an assertion message."""
        lines = [f"{self.label} passed {self.passes} of {len(self.trials)}."]
        return "\n".join(lines + [f"{trial.title}: {failure}" for trial in self.trials for failure in trial.failures])


def _serialize_trial(trial: Trial) -> dict[str, Any]:
    return {
        "case": trial.case,
        "repeat": trial.repeat,
        "passed": trial.passed,
        "failures": [asdict(failure) for failure in trial.failures],
        **_camelize_keys(vars(trial.spent)),
        "runs": [result.to_dict() | {"calls": [call.to_dict() for call in result.calls]} for result in trial.results],
    }


def _camelize_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {to_camel(name): value for name, value in values.items()}


# XML 1.0 forbids these characters, even escaped.
_ILLEGAL_XML_CHARS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def to_junit(reports: Sequence[Report]) -> str:
    root = Element("testsuites", _build_count_attributes([trial for report in reports for trial in report.trials]))
    for report in reports:
        suite = SubElement(root, "testsuite", _build_count_attributes(report.trials), name=report.label)
        for trial in report.trials:
            case = SubElement(suite, "testcase", name=trial.title, classname=report.label, time=f"{trial.seconds:.3f}")
            if trial.failures:
                tag, first = "error" if trial.is_error else "failure", trial.failures[0]
                element = SubElement(case, tag, type=first.kind, message=first.message)
                element.text = "\n".join(map(str, trial.failures))
    indent(root)
    return _ILLEGAL_XML_CHARS.sub("\ufffd", tostring(root, encoding="unicode")) + "\n"


def _build_count_attributes(trials: Sequence[Trial]) -> dict[str, str]:
    errors = sum(trial.is_error for trial in trials)
    return {
        "tests": str(len(trials)),
        "failures": str(sum(not trial.passed for trial in trials) - errors),
        "errors": str(errors),
        "time": f"{sum(trial.seconds for trial in trials):.3f}",
    }
