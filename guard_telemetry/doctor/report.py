"""What the doctor found: lines for a person, and facts for a program."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

SCHEMA_VERSION = 1


class Level(str, enum.Enum):
    OK = "ok"
    WARNING = "warning"
    UNKNOWN = "unknown"
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    section: str
    level: Level
    message: str
    remedy: str | None = None


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)

    def section(self, name: str) -> Section:
        return Section(name, self.findings)

    def count(self, level: Level) -> int:
        return sum(finding.level is level for finding in self.findings)

    @property
    def verdict(self) -> str:
        if self.count(Level.PROBLEM):
            return "problem"
        return "inconclusive" if self.count(Level.UNKNOWN) else "ok"

    def to_json(self) -> dict[str, Any]:
        findings = [vars(each) | {"level": each.level.value} for each in self.findings]
        head = {"schema_version": SCHEMA_VERSION, "verdict": self.verdict}
        return head | self.facts | {"findings": findings}


@dataclass(frozen=True)
class Section:
    """Whatever is not ok comes with its remedy."""

    name: str
    findings: list[Finding]

    def ok(self, message: str) -> None:
        self.findings.append(Finding(self.name, Level.OK, message))

    def warning(self, message: str, remedy: str) -> None:
        self.findings.append(Finding(self.name, Level.WARNING, message, remedy))

    def unknown(self, message: str, remedy: str) -> None:
        self.findings.append(Finding(self.name, Level.UNKNOWN, message, remedy))

    def problem(self, message: str, remedy: str) -> None:
        self.findings.append(Finding(self.name, Level.PROBLEM, message, remedy))

    def problem_from(self, error: Exception) -> None:
        """The text of an `InputError` is the cause, a colon and the remedy."""
        cause, _, remedy = str(error).rpartition(": ")
        self.problem(cause, remedy)
