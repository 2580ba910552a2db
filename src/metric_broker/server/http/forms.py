"""Reads the forms that InfluxDB's and Prometheus's clients post."""

from urllib.parse import parse_qsl

from fastapi import Request
from starlette.datastructures import QueryParams

from metric_broker.model import limits
from metric_broker.model.errors import BadRequestError, TooLargeError
from metric_broker.server.http.bodies import read_body

_FORM_MEDIA_TYPE = "application/x-www-form-urlencoded"


async def read_parameters(request: Request) -> QueryParams:
    """Return the parameters of the URL and of a posted form. The form takes precedence."""
    if request.method != "POST" or not request.headers.get("content-type", "").lower().startswith(_FORM_MEDIA_TYPE):
        return request.query_params
    if len(form := await read_body(request)) > limits.FORM_BYTES:
        raise TooLargeError(f"The form is over {limits.FORM_BYTES} bytes")
    try:
        posted = parse_qsl(form.decode(), keep_blank_values=True, max_num_fields=limits.FORM_FIELDS)
    except ValueError:
        raise BadRequestError(f"A form must be UTF-8, with at most {limits.FORM_FIELDS} fields") from None
    return QueryParams([*request.query_params.multi_items(), *posted])
