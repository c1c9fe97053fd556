"""How flags are declared, and the flags that every client command has."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from tensoryard.rpc.channel import Credentials


def flag(name: str, help: str, *aliases: str, **settings: Any) -> Any:
    """Declares `--some-name`, which `TENSORYARD_SOME_NAME` also sets."""
    settings.setdefault("envvar", "TENSORYARD_" + name.lstrip("-").upper().replace("-", "_"))
    return typer.Option(name, *aliases, help=help, **settings)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spreads each dataclass parameter of `command` into one flag for each of its fields."""
    own = inspect.signature(command).parameters
    groups = {
        name: inspect.signature(parameter.annotation).parameters
        for name, parameter in own.items()
        if hasattr(parameter.annotation, "__dataclass_fields__")
    }

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, fields in groups.items():
            values[name] = own[name].annotation(**{field: values.pop(field) for field in fields})
        command(**values)

    parameters = [parameter for name, parameter in own.items() if name not in groups]
    parameters += [parameter for fields in groups.values() for parameter in fields.values()]
    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return run


AsJson = Annotated[bool, flag("--json", "Print JSON, for scripts.")]

_PANEL = {"rich_help_panel": "Credentials"}


@dataclass(frozen=True)
class CredentialFlags:
    """The flags with which every client command proves who it is, and trusts its server."""

    token: Annotated[str | None, flag("--token", "The bearer token.", **_PANEL)] = None
    ca: Annotated[Path | None, flag("--ca", "Trust this CA, and use TLS.", **_PANEL)] = None
    client_cert: Annotated[
        Path | None, flag("--client-cert", "A certificate for mutual TLS.", **_PANEL)
    ] = None
    client_key: Annotated[
        Path | None, flag("--client-key", "That certificate's key.", **_PANEL)
    ] = None
    server_name: Annotated[
        str | None, flag("--server-name", "Expect this name in the certificate.", **_PANEL)
    ] = None

    def as_keywords(self) -> "Credentials":
        return {
            "token": self.token,
            "ca": self.ca,
            "client_cert": self.client_cert,
            "client_key": self.client_key,
            "server_name": self.server_name,
        }
