"""Number formats, and which one each node of a graph has."""
