"""What the kernel says of a laptop GPU's runtime suspend. Reading it wakes no card."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PCI_DEVICES = Path("/sys/bus/pci/devices")
# "Max-Q" alone does not tell: the RTX PRO 6000 Max-Q Workstation Edition is a desktop card.
_LAPTOP = re.compile(r"laptop|mobile|max-q design|\bMX\d", re.IGNORECASE)


@dataclass(frozen=True)
class Suspension:
    folder: Path

    @classmethod
    def of(cls, pci: Any, name: str | None) -> Suspension | None:
        """`None` for a card that never suspends. Desktops often allow it too, to no effect."""
        if pci is None:
            return None
        self = cls(PCI_DEVICES / f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" / "power")
        has_suspended = self.is_suspended or self._word("runtime_suspended_time") not in ("", "0")
        is_laptop = has_suspended or _LAPTOP.search(name or "")
        return self if is_laptop and self._word("control") == "auto" else None

    @property
    def is_suspended(self) -> bool:
        return self._word("runtime_status") == "suspended"

    def _word(self, name: str) -> str:
        try:
            return (self.folder / name).read_text().strip()
        except OSError:
            return ""
