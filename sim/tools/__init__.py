"""Finds or installs the outside tools, and caches what they build."""
