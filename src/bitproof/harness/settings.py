"""What a pytest process is told by the process that starts it."""

import json
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, TypeAdapter

from bitproof.harness.options import Options
from bitproof.harness.suites import suites_folder

# pytest's log capture walks all of torch's loggers three times per case, which is slow.
# Without it, logs go to stderr.
NO_LOGGING = ("-p", "no:logging")
OPTION = "--bitproof"  # of the plugin. Its value is the settings, as JSON


class RunnerSettings(BaseModel):
    """For a process that the supervisor starts."""

    role: Literal["runner"] = "runner"
    options: Options
    runners: int  # how many such processes share the cases
    events: int  # file descriptor of the pipe to the supervisor
    listener: int | None  # file descriptor of the socket for the ranks' store, if there are ranks
    folder: Path  # for its scratch files. All runners have theirs in one parent folder

    @property
    def tracebacks(self) -> Path:
        """The file where faulthandler says what each thread was doing at a crash or a hang."""
        return self.folder / "tracebacks"


class RankSettings(BaseModel):
    """For a rank, and for the torchrun agent that starts it."""

    role: Literal["rank"] = "rank"
    options: Options
    launch: int  # counts the times that ranks have been started in this run
    per_node: int  # ranks on each machine
    folder: Path  # for torchrun's logs and the ranks' tracebacks


Settings = RunnerSettings | RankSettings
_SETTINGS: TypeAdapter[Settings] = TypeAdapter(Annotated[Settings, Field(discriminator="role")])


def pytest_arguments(settings: Settings) -> list[str]:
    suites = suites_folder()
    return [
        str(suites / settings.options.definition.folder),
        *("-c", str(suites / "pytest.ini")),
        *("-p", "bitproof.harness.plugin"),
        # `json` can write a path that is not valid Unicode, which pydantic's own writer refuses.
        f"{OPTION}={json.dumps(settings.model_dump(), default=str)}",
    ]


def read_settings(argument: str) -> Settings:
    return _SETTINGS.validate_python(json.loads(argument))
