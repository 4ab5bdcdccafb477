"""What a scan returns."""

from typing import Any

from pyguard_kernels.scanning.summary import Summary
from pyguard_kernels.scanning.views import json_view, page, text


class ScanResult(Summary):
    """What `scan` found. It prints as a report, shows as a page in a notebook, and is true if `ok`.

    Attributes:
        bad: A `BadSample` for each file or sample with bad labels, in order of source.
        unreadable: An `Unreadable` for each one that could not be read.
        findings: Each `Finding` about the set as a whole, such as a likely cause.
        histogram: How often each label occurs, after any mapping.
        unlisted: How many labels the histogram leaves out, where the values are very many.
        scanned: How many files or samples were tried, the unreadable ones too.
        total: How many there are, or None if that is unknown.
        skipped: The files that were passed over, as `counts` and `names` for each reason.
        interrupted: Whether Ctrl-C ended the scan.

    >>> result = pg.scan([{"labels": [0, 1]}, {"labels": [1, 255]}], 2)
    >>> result.ok, result.scanned, result.histogram
    (False, 2, {0: 1, 1: 2, 255: 1})
    >>> [sample.source for sample in result.bad]
    [1]
    """

    def to_dict(self) -> dict[str, Any]:
        """Returns the result as plain data for `json.dumps`, as `pyguard scan --json` prints it.

        >>> data = pg.scan([{"labels": [0, 1]}, {"labels": [1, 255]}], 2).to_dict()
        >>> data["ok"], data["bad"][0]["source"]
        (False, 1)
        """
        return json_view.render(self)

    def to_html(self) -> str:
        """Returns a web page that shows the worst masks, and that needs no other file.

        >>> page = pg.scan([{"labels": [0, 1]}, {"labels": [1, 255]}], 2).to_html()
        >>> "1 of 2 samples has bad labels" in page
        True
        """
        return page.render(self)

    def __bool__(self) -> bool:
        return self.ok  # or `assert pg.scan(...)` would always pass

    def __repr__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        return page.render(self, embedded=True)
