"""The private APIs and version quirks of other libraries, a file for each."""
