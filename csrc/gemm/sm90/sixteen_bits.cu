#include "gemm/sm90/kernel.cuh"

template void fastbackend::gemm::launch_sm90<false>(const Params&, Queue);
