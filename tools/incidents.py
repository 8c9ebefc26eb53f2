"""The incident review's tools, over a fictional day of two services. Yours would query a monitoring system."""

from typing import Literal

from loopwright import tool

Service = Literal["checkout", "search"]

NORMAL_ERROR_PERCENT = 1.0
ERROR_PERCENT = {
    "checkout": {"13:30": 0.2, "14:00": 0.3, "14:30": 18.0, "15:00": 21.5},
    "search": {"13:30": 0.1, "14:00": 6.5, "14:30": 7.0, "15:00": 6.8},
}
DEPLOYS = {
    "checkout": [
        {"id": "d-101", "time": "09:10", "change": "New logo on receipts"},
        {"id": "d-117", "time": "14:20", "change": "Switch payment client"},
    ],
    "search": [{"id": "d-112", "time": "13:50", "change": "Rebuild the index hourly"}],
}


@tool(side_effect="read")
def get_error_rates(service: Service) -> dict[str, float]:
    """The percentage of a service's requests that failed, by time of day."""
    return ERROR_PERCENT[service]


@tool(side_effect="read")
def list_deploys(service: Service) -> list[dict[str, str]]:
    """Today's deploys of a service."""
    return DEPLOYS[service]


@tool(side_effect="read")
def check_report(service: str, errors_began: str, deploy_id: str) -> dict[str, object]:
    """Whether a report agrees with the records."""
    error = _find_report_error(service.lower(), errors_began, deploy_id)
    return {"success": error is None, "message": error}


def _find_report_error(service: str, errors_began: str, deploy_id: str) -> str | None:
    if service not in DEPLOYS:
        return f"service must be one of: {', '.join(DEPLOYS)}."
    if ERROR_PERCENT[service].get(errors_began, 0) <= NORMAL_ERROR_PERCENT:
        return f"The metrics show no raised errors at {errors_began}. Use the time that metrics_analyst gave."
    if not any(deploy["id"] == deploy_id and deploy["time"] <= errors_began for deploy in DEPLOYS[service]):
        return f"{service} has no deploy {deploy_id} before {errors_began}. Use an id that deploy_analyst gave."
    return None
