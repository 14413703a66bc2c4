"""Optional SIMD kernels for the CPU, which LLVM compiles on first use. See docs/performance.md.

Most modules here import llvmlite, so import them only after `loading` has said that they work.

- `quantizers`, `strips`, `matmul` and `norms` hold the kernels.
- `codes` and `scales` hold the arithmetic that the kernels share.
- `lanes` and `matrix` are the small language in which the kernels are written.
- `jit` traces a kernel to LLVM's IR and runs it, and `machine` compiles that IR.
- `threads` spreads a kernel over torch's threads.
"""

LANES = 16  # elements in one vector: as many float32 values as an AVX-512 register holds
