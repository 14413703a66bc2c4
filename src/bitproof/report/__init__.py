"""What a run leaves behind (JSON, JUnit, a terminal summary), and what is made from that."""
