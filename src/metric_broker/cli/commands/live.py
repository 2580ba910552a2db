"""`pub` and `sub`."""

import sys
from decimal import Decimal
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from metric_broker.cli.arguments import X_FORMATS, parse_x
from metric_broker.cli.client_options import AsJson, Domain, Key, Url, create_client
from metric_broker.cli.output import print_diagnostic, print_json
from metric_broker.model.errors import BadRequestError

if TYPE_CHECKING:
    from metric_broker.client import Measurement

commands = typer.Typer()


# Unknown options pass as arguments, or a negative y would be read as one.
@commands.command(context_settings={"ignore_unknown_options": True})
def pub(
    address: Annotated[str, typer.Argument(help="A Group and a Tag, such as 000C:3E01; or with --group, a name.")],
    y: Annotated[str, typer.Argument(help="A number, or - for one number from each line of standard input.")],
    x: Annotated[str | None, typer.Option("--x", help=f"{X_FORMATS}. For a cts Tag, now by default.")] = None,
    group: Annotated[
        str | None, typer.Option(help="The Groups in which a name gets its cts_f64 Tag, such as 0020.")
    ] = None,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Publish a point, and print it once it is stored.

    Example: metric-broker pub shed_temp 23.5 --group 0020
    """
    from metric_broker.model.addresses import parse_address
    from metric_broker.model.dtypes import FLOAT, get_dtype

    _validate_target(address, group)
    is_float = group is not None or get_dtype(parse_address(address)).y.kind == FLOAT
    if y == "-" and x is not None:
        raise BadRequestError("With one --x, each line would replace the previous one: omit --x")
    parsed_x = None if x is None else parse_x(x, "--x")
    texts = filter(None, map(str.strip, sys.stdin)) if y == "-" else [y]
    with create_client(url, domain, key) as client:
        for text in texts:
            value = _parse_y(text, is_float=is_float)
            if group is not None:  # Allocated after the first y is parsed, so that an invalid one creates no Tag.
                (address,) = client.allocate(group, "cts_f64", [{"source": address, "metric": address}])
                group = None
            _print_measurement(client.publish(address, value, parsed_x), as_json=as_json)


def _validate_target(target: str, group: str | None) -> None:
    """Require --group with a name, and reject it with an address or a selector, which would become a metric name."""
    if "{" in target or (group is not None and ":" in target):
        raise BadRequestError(f"Pass either an address, or a plain name with --group; received {target!r}")
    if group is None and ":" not in target:
        raise BadRequestError(
            f"{target!r} is not an address such as 000C:3E01. To publish by name, pass --group, such as --group 0020"
        )


@commands.command()
def sub(
    targets: Annotated[list[str], typer.Argument(help="Groups, ranges, addresses and selectors: 000C 000D:3E01 temp.")],
    since: Annotated[str, typer.Option(help="now, latest, or the seq of the last measurement seen.")] = "now",
    count: Annotated[int | None, typer.Option(min=1, help="Stop after this many.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Print measurements as they are published, one a line. Resumes automatically after a lost connection.

    Example: metric-broker sub 000C --since latest
    """
    with create_client(url, domain, key) as client:
        subscription = client.subscribe(
            *targets, since=since, on_lost=lambda lost: print_diagnostic(f"Warning: {lost}")
        )
        print_diagnostic("Subscribed. Ctrl-C stops.")
        for measurement in islice(subscription, count):
            _print_measurement(measurement, as_json=as_json)


def _parse_y(text: str, *, is_float: bool) -> float:
    try:
        number = float(text)
    except ValueError:
        raise BadRequestError(f"y must be a number, such as 23.5, not {text!r}") from None
    if is_float or not number.is_integer():
        return number
    exact = Decimal(text)  # The float has rounded a 64-bit integer.
    if exact != int(exact):
        raise BadRequestError(f"y must be an integer for this Tag, not {text}")
    return int(exact)


def _print_measurement(measurement: Measurement, *, as_json: bool) -> None:
    from metric_broker.client.values import encode_point

    point = encode_point(measurement.tag, measurement.x, measurement.y)
    if not as_json:
        print(measurement.address, point["x"], point["y"], sep="  ", flush=True)
        return
    if measurement.seq is not None:
        point |= {"seq": str(measurement.seq), "kind": measurement.kind.name.lower()}
    print_json({"address": measurement.address, **point})
