"""A result as text, as a page and as JSON. The words that they share are in `text`."""
