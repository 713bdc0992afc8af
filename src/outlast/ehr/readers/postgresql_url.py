"""Converts a PostgreSQL URL to libpq's keywords. libpq's own parser quotes a malformed URL, with its password."""

import re
from urllib.parse import unquote

from outlast.errors import InputError

SECRET_PARAMETERS = ("password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key")
# An unknown parameter may be the rest of a password with an unencoded "&", so it must not reach libpq's messages.
_PARAMETERS = frozenset({
    *SECRET_PARAMETERS, "application_name", "channel_binding", "client_encoding", "connect_timeout", "dbname",
    "fallback_application_name", "gssdelegation", "gssencmode", "gsslib", "host", "hostaddr", "keepalives",
    "keepalives_count", "keepalives_idle", "keepalives_interval", "krbsrvname", "load_balance_hosts",
    "max_protocol_version", "min_protocol_version", "oauth_client_id", "oauth_issuer", "oauth_scope", "options",
    "passfile", "port", "require_auth", "requirepeer", "service", "ssl_max_protocol_version",
    "ssl_min_protocol_version", "sslcert", "sslcertmode", "sslcompression", "sslcrl", "sslcrldir", "sslkey", "sslmode",
    "sslnegotiation", "sslrootcert", "sslsni", "target_session_attrs", "tcp_user_timeout", "user",
})  # fmt: skip
# With these, a network failure ends a read within about two minutes.
_DEFAULTS = frozendict(
    fallback_application_name="outlast",
    connect_timeout="30",
    keepalives_idle="60",
    keepalives_interval="10",
    keepalives_count="6",
)
_URL = re.compile(
    r"(?:(?P<user>[^:/?]*)(?::(?P<password>[^/?]*))?@)?(?P<hosts>[^/?@]*)(?:/(?P<dbname>[^?@]*))?(?:\?(?P<query>.*))?"
)
_HOST = re.compile(r"(?:\[(?P<address>[^]]+)\]|(?P<name>[^:]*))(?::(?P<port>\d*))?")
_MALFORMED = (
    "The PostgreSQL URL must have the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE?NAME=VALUE, where each NAME "
    "is a connection parameter of libpq. Percent-encode any of / ? & % in the password, or give it as PGPASSWORD."
)


def parse_url(url: str) -> dict[str, str]:
    """Return the connection parameters. An error quotes no part of `url`."""
    match = _URL.fullmatch(url.strip().partition("://")[2])
    if match is None or "\0" in unquote(url):
        raise InputError(_MALFORMED)
    hosts = [host for text in match["hosts"].split(",") if (host := _HOST.fullmatch(text))]
    query = [item.partition("=") for item in (match["query"] or "").split("&") if item]
    if len(hosts) <= match["hosts"].count(",") or not all(name in _PARAMETERS and sign for name, sign, _ in query):
        raise InputError(_MALFORMED)
    parameters = {name: match[name] for name in ("user", "password", "dbname")}
    parameters["host"] = ",".join(host["address"] or host["name"] for host in hosts)
    parameters["port"] = ",".join(host["port"] or "" for host in hosts)
    parameters |= {name: value for name, _, value in query}
    decoded = {name: unquote(value) for name, value in parameters.items() if value}
    return {**_DEFAULTS, **decoded, "client_encoding": "UTF8"}


def format_connection_string(parameters: dict[str, str]) -> str:
    return " ".join(f"{name}='{re.sub(r"['\\]", r'\\\g<0>', value)}'" for name, value in parameters.items())
