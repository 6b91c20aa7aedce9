"""Numba decorators for compiled kernels.

Kernels release the GIL and run on Python threads. Numba's thread pool is not used, because its portable backend aborts
when two server requests use it concurrently.
"""

import numba

compile_kernel = numba.njit(cache=True, nogil=True, error_model="numpy")
compile_inline = numba.njit(forceinline=True, error_model="numpy")
