"""`key create`, `key list`, `key revoke` and `token`."""

from typing import Annotated, Any

import typer

from metric_broker.cli.arguments import parse_duration_option, parse_x
from metric_broker.cli.client_options import AsJson, Domain, Key, Url, create_client
from metric_broker.cli.output import print_diagnostic, print_json, print_table
from metric_broker.model.errors import BadRequestError
from metric_broker.model.limits import TOKEN_SECONDS
from metric_broker.model.times import SECOND

commands = typer.Typer()
keys = typer.Typer(help="Create, list and revoke keys. Needs an admin key.", no_args_is_help=True)
commands.add_typer(keys, name="key")

Claims = Annotated[
    list[str] | None,
    typer.Option(
        "--claim",
        metavar="GROUPS:FLAGS",
        help="Such as 000C,0064-00C7:PS. P publishes, S subscribes and reads, W changes settings and purges. "
        "A third part sets the audit flags. May be repeated.",
    ),
]
Topics = Annotated[
    list[str] | None,
    typer.Option(
        "--topic",
        metavar="FILTER:FLAGS",
        help="A claim on MQTT topics, such as 'site-a/#:PS'. P publishes and S subscribes. May be repeated.",
    ),
]


@keys.command("create")
def create_key(
    name: Annotated[str, typer.Argument(help="What the key is for; the audit log shows it.")],
    claims: Claims = None,
    topics: Topics = None,
    admin: Annotated[bool, typer.Option("--admin", help="Every flag everywhere, and manages keys.")] = False,
    expires: Annotated[str | None, typer.Option(metavar="TIME", help="Such as 2027-06-01 or +90d.")] = None,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Create a key and print it. It is shown only this once.

    Example: metric-broker key create plant-a --claim 000C,0064-00C7:PS
    """
    if not (claims or topics or admin):
        raise BadRequestError(
            "The key would have no permissions: pass --claim, such as --claim 000C:PS, --topic or --admin"
        )
    expires_at = None if expires is None else str(parse_x(expires, "--expires"))
    with create_client(url, domain, key) as client:
        created = client.create_key(name, _parse_claims(claims, topics), admin=admin, expires_at=expires_at)
    if as_json:
        print_json(created)
    else:
        print(created["key"], flush=True)
        print_diagnostic(f"Created key {created['id']}. Save it now: it is not shown again.")


@keys.command("list")
def list_keys(as_json: AsJson = False, url: Url = None, domain: Domain = None, key: Key = None) -> None:
    """List the keys, without their secrets.

    Example: metric-broker key list
    """
    with create_client(url, domain, key) as client:
        entries = client.list_keys()
    if as_json:
        print_json({"keys": entries})
        return
    rows = [
        (entry["id"], entry["name"], _format_claims(entry), entry["expires_at"], entry["last_used_at"])
        for entry in entries
    ]
    print_table(("id", "name", "claims", "expires", "last used"), rows)


@keys.command("revoke")
def revoke_key(
    key_id: Annotated[str, typer.Argument(metavar="ID", help="As `key list` shows it.")],
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Revoke a key, with its tokens and its open connections.

    Example: metric-broker key revoke 7
    """
    with create_client(url, domain, key) as client:
        client.revoke_key(key_id)
    if as_json:
        print_json({"revoked": key_id})
    else:
        print(f"Revoked key {key_id}.")


@commands.command()
def token(
    ttl: Annotated[str, typer.Option(metavar="SPAN", help="How long it opens connections: 90s, 15m, 7d.")] = "1h",
    claims: Claims = None,
    topics: Topics = None,
    as_json: AsJson = False,
    url: Url = None,
    domain: Domain = None,
    key: Key = None,
) -> None:
    """Print a short-lived token, with the key's claims or narrower ones.

    Example: metric-broker token --ttl 15m --claim 000C:S
    """
    ttl_seconds = parse_duration_option(ttl, "--ttl") // SECOND
    if not 1 <= ttl_seconds <= TOKEN_SECONDS:
        raise BadRequestError(f"--ttl must be from 1s to {TOKEN_SECONDS // 86_400}d, not {ttl}")
    with create_client(url, domain, key) as client:
        created = client.create_token(ttl_seconds, _parse_claims(claims, topics) or None)
    if as_json:
        print_json(created)
    else:
        print(created["token"])


def _parse_claims(group_texts: list[str] | None, topic_texts: list[str] | None) -> list[dict[str, Any]]:
    claims: list[dict[str, Any]] = []
    for text in group_texts or ():
        parts = text.upper().split(":")
        if len(parts) not in (2, 3):
            raise BadRequestError(f"--claim must be GROUPS:FLAGS, such as 000C,0064-00C7:PS, not {text!r}")
        claims.append(dict(zip(("groups", "flags", "audit_flags"), parts, strict=False)))
    for text in topic_texts or ():
        topic_filter, _, flags = text.rpartition(":")
        if not topic_filter or flags.upper() not in ("P", "S", "PS", "SP"):
            raise BadRequestError(f"--topic must be FILTER:FLAGS with P, S or both, such as site-a/#:PS, not {text!r}")
        claims.append({"topics": [topic_filter], "flags": flags.upper()})
    return claims


def _format_claims(key: dict[str, Any]) -> str:
    """Return the key's claims in the syntax of --claim and --topic."""
    from metric_broker.model.claims import Claim

    if key["admin"]:
        return "admin"
    texts = []
    for claim in map(Claim.from_json, key["claims"]):
        if claim.groups:
            texts.append(f"{claim.groups.to_text()}:{claim.flags}:{claim.audit_flags}".rstrip(":"))
        texts += [f"{topic_filter}:{claim.flags}" for topic_filter in claim.topics]
    return " ".join(texts)
