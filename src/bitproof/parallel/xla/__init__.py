"""The parts of `bitproof.parallel.xla_fsdp`, which is the public interface."""
