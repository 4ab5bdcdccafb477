"""What a scan returns."""

from typing import Any

from pyguard_kernels.scanning.summary import Summary
from pyguard_kernels.scanning.views import json_view, page, text


class ScanResult(Summary):
    def to_dict(self) -> dict[str, Any]:
        """Plain data that `json.dumps` takes."""
        return json_view.render(self)

    def to_html(self) -> str:
        """A page that needs no other file."""
        return page.render(self)

    def __bool__(self) -> bool:
        return self.ok  # or `assert pg.scan(...)` would always pass

    def __repr__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        return page.render(self, embedded=True)
