"""The tuned path on a CPU: SIMD kernels, compiled by LLVM on first use. See docs/performance.md."""
