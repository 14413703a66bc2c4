"""Starts an audit, in a command or in a `with` block, and writes its reports."""
