"""Who we are to Google. The settings and their order are those of Pulumi's Google provider."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tpu_pools.errors import PermissionDenied, SpecError
from tpu_pools.spec.cluster import is_loopback

if TYPE_CHECKING:
    from google.auth.credentials import Credentials

TOKEN_VARIABLE = "GOOGLE_OAUTH_ACCESS_TOKEN"
CONFIG_KEYS = (
    "gcp:accessToken",
    "gcp:credentials",
    "gcp:impersonateServiceAccount",
    "gcp:impersonateServiceAccountDelegates",
    "gcp:iamCredentialsCustomEndpoint",
)
_TOKEN, _KEY, _ACCOUNT, _DELEGATES, _IAM = CONFIG_KEYS
_KEY_VARIABLES = ("GOOGLE_CREDENTIALS", "GOOGLE_CLOUD_KEYFILE_JSON", "GCLOUD_KEYFILE_JSON")
_ACCOUNTS = "projects/-/serviceAccounts/"
_SCOPES = (
    "https://www.googleapis.com/auth/cloud-platform",
    # Without it Kubernetes knows a service account by number, and RBAC bindings do not match.
    "https://www.googleapis.com/auth/userinfo.email",
)


@dataclass(frozen=True, kw_only=True)
class SignIn:
    """A token, else a key, else the application default; and then perhaps another account."""

    token: str = field(repr=False)
    key: str = field(repr=False)
    """A credentials file's path, or its text."""
    key_setting: str
    account: str
    delegates: tuple[str, ...]
    iam_endpoint: str

    @classmethod
    def read(cls, config: Mapping[str, str]) -> Self:
        """Read a stack's `CONFIG_KEYS`, and the environment where those are unset."""

        def first(*names: str) -> str:
            values = (config.get(name) or os.environ.get(name, "") for name in names)
            return next(filter(None, map(str.strip, values)), "")

        token, keys = (_TOKEN, [_KEY]) if first(_TOKEN, _KEY) else (TOKEN_VARIABLE, _KEY_VARIABLES)
        key_setting = next(filter(first, keys), "")
        return cls(
            token=first(token),
            key=key_setting and first(key_setting),
            key_setting=key_setting,
            account=first(_ACCOUNT, "GOOGLE_IMPERSONATE_SERVICE_ACCOUNT"),
            delegates=_delegates(first(_DELEGATES)),
            iam_endpoint=first(_IAM, "GOOGLE_IAM_CREDENTIALS_CUSTOM_ENDPOINT"),
        )

    def credentials(self, *, loopback: bool) -> "Credentials":
        """Build the credentials. A `loopback` endpoint may be anyone's, so it gets no real key."""
        from google.auth import impersonated_credentials

        own = self._own_credentials(loopback)
        if not self.account:
            return own
        endpoint = f"{self.iam_endpoint.rstrip('/')}/{_ACCOUNTS}{self.account}:generateAccessToken"
        return impersonated_credentials.Credentials(  # type: ignore[no-untyped-call]
            own,
            self.account,
            list(_SCOPES),
            delegates=[_ACCOUNTS + it.removeprefix(_ACCOUNTS) for it in self.delegates],
            iam_endpoint_override=endpoint if self.iam_endpoint else None,
        )

    def _own_credentials(self, loopback: bool) -> "Credentials":
        import google.auth
        from google.oauth2.credentials import Credentials

        if self.token:
            return Credentials(self.token)  # type: ignore[no-untyped-call]
        try:
            info = json.loads(self._key_text()) if self.key else {}
            if loopback and not is_loopback(info.get("token_uri") or info.get("token_url", "")):
                raise PermissionDenied(
                    f"an endpoint on loopback never gets your own credentials; set {TOKEN_VARIABLE}"
                )
            if self.key:
                return google.auth.load_credentials_from_dict(info, _SCOPES)[0]  # type: ignore[no-any-return, no-untyped-call]
        except (
            OSError,
            ValueError,
            AttributeError,
            google.auth.exceptions.DefaultCredentialsError,
        ):
            # Neither the value nor the error is shown, since either may have the key in it.
            raise PermissionDenied(
                f"{self.key_setting} is neither the path nor the text of a Google credentials "
                "file. Correct it, or unset it."
            ) from None
        return google.auth.default(scopes=_SCOPES)[0]

    def _key_text(self) -> str:
        return self.key if self.key.startswith("{") else Path(self.key).expanduser().read_text()


def _delegates(text: str) -> tuple[str, ...]:
    try:
        accounts = json.loads(text or "[]")
    except ValueError:
        accounts = None
    if not isinstance(accounts, list):
        raise SpecError.at(_DELEGATES, f"{text!r} is not a list; list the accounts' addresses")
    return tuple(map(str, accounts))
