"""What a run leaves behind: JSON, JUnit and a terminal summary."""
