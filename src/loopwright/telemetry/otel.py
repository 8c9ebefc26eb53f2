"""Detects and starts the OpenTelemetry SDK. Without one, no span is created and nothing more is imported."""

import os
import sys
from importlib.util import find_spec

from loopwright.core.errors import ConfigError


def is_sdk_configured() -> bool:
    return _has_sdk("trace", "get_tracer_provider") or _has_sdk("metrics", "get_meter_provider")


def _has_sdk(signal: str, get_provider: str) -> bool:
    api = sys.modules.get(f"opentelemetry.{signal}")
    # The API's own providers, the proxy and the no-op, record nothing.
    return api is not None and not type(getattr(api, get_provider)()).__module__.startswith(api.__name__)


def set_up_from_environment() -> None:
    """For the command line: start the SDK if the standard variables name an endpoint or an exporter."""
    exporters = {signal: _get_exporter_names(signal) for signal in ("TRACES", "METRICS")}
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if is_disabled or not any(exporters.values()) or _has_sdk("trace", "get_tracer_provider"):
        return
    if find_spec("opentelemetry.sdk") is None:
        # The variables may be meant for other programs on this machine, so this is no error.
        print("Not exporting telemetry: the OpenTelemetry SDK is missing. Install the `otel` extra.", file=sys.stderr)
        return
    from opentelemetry.sdk._configuration import _OTelSDKConfigurator  # The base class of SDK distributions.

    os.environ.update({f"OTEL_{signal}_EXPORTER": names or "none" for signal, names in exporters.items()})
    os.environ.setdefault("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
    if "service.name" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        os.environ.setdefault("OTEL_SERVICE_NAME", "loopwright")
    try:
        _OTelSDKConfigurator().configure()  # type: ignore[no-untyped-call]
    except (RuntimeError, ValueError) as error:
        raise ConfigError(f"OpenTelemetry could not start: {error}. Check the OTEL_ variables.") from None


def _get_exporter_names(signal: str) -> str | None:
    has_endpoint = any(os.environ.get(f"OTEL_EXPORTER_OTLP_{part}ENDPOINT") for part in ("", f"{signal}_"))
    names = os.environ.get(f"OTEL_{signal}_EXPORTER", "").strip().lower() or ("otlp" if has_endpoint else "none")
    return None if names == "none" else names
