"""Runs the suites and reports on them. Not a public interface."""
