"""Report sections, text formatting and HTML rendering."""
