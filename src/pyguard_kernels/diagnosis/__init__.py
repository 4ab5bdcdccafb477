"""Evidence -> hints -> text. Pure functions that know nothing of torch or of devices."""
