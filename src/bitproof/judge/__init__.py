"""Compares arrays with the oracle. It uses no pytest, command-line options or files."""
