"""What a deployment says without code. The environment comes first, then a .env file, then secret files."""

import os
import re
from typing import Any

from pydantic import Field, ValidationError, model_validator
from pydantic_settings import (
    BaseSettings,
    DotEnvSettingsSource,
    SecretsSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from policyloop import settings_files
from policyloop.cel.spelling import closest
from policyloop.settings_files import PREFIX

_ENVIRONMENT_ONLY = {"POLICYLOOP_STATE_DIR", "POLICYLOOP_ENV_FILE", "POLICYLOOP_SECRETS_DIR"}
_BLANKS = "\ufeff \t\r\n"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_file_encoding="utf-8-sig", env_ignore_empty=True, extra="ignore", frozen=True
    )

    policy: str | None = None  # a file, or builtin:NAME
    watch: bool = False
    store: str | None = Field(default=None, repr=False)  # it can hold a password
    baseline: str | None = None
    shadow: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _trimmed(cls, given: dict[str, Any]) -> dict[str, Any]:
        trimmed = {name: each.strip(_BLANKS) if isinstance(each, str) else each for name, each in given.items()}
        return {name: each for name, each in trimmed.items() if each != ""}


def read_settings() -> Settings:
    """Raises ValueError. A setting that was meant and cannot be used is an error, as it may be what names the rules."""
    env_file = settings_files.env_file()
    sources: dict[str, Any] = {"_env_file": env_file, "_secrets_dir": settings_files.secrets_dir()}
    try:
        _check_names()
        settings = Settings(**sources)
        parsed = DotEnvSettingsSource(Settings, env_file, env_ignore_empty=False).env_vars
    except ValidationError as error:
        problem = error.errors()[0]
        raise ValueError(f"{PREFIX}{str(problem['loc'][0]).upper()}: {problem['msg']}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{env_file} is not UTF-8 text: save it as UTF-8") from None
    except (SettingsError, OSError) as error:
        raise ValueError(f"the settings cannot be read: {error.__cause__ or error}") from None
    for name in sorted(settings_files.names_in_env_file()):
        if parsed.get(name.lower()) is None:
            raise ValueError(f"the line for {name} in {env_file} cannot be read: write it as {name}=VALUE")
    return settings


def baselines_in_files() -> list[str]:
    """Each of them holds, though a source that comes before it names another."""
    sources = (
        DotEnvSettingsSource(Settings, settings_files.env_file()),
        SecretsSettingsSource(Settings, settings_files.secrets_dir()),
    )
    names = (source().get("baseline", "").strip(_BLANKS) for source in sources)
    return [name for name in names if name]


def _check_names() -> None:
    """Only a near miss is an error: Kubernetes gives a service called policyloop variables with this prefix."""
    in_environment = {name.upper() for name in os.environ if name.upper().startswith(PREFIX)}
    in_files = settings_files.names_in_env_file() | settings_files.names_of_secrets()
    for name in sorted(in_files & _ENVIRONMENT_ONLY - in_environment):
        raise ValueError(f"{name} is read only from the environment, and not from a file")
    for name in sorted(in_environment | in_files):
        word = name.removeprefix(PREFIX).lower()
        meant = closest(re.sub(r"_(file|path|url)$|\.\w+$", "", word), Settings.model_fields, cutoff=0.8)
        if meant and meant != word:
            raise ValueError(f"{name} is not a setting: did you mean {PREFIX}{meant.upper()}?")
