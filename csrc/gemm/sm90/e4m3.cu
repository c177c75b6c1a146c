#include "gemm/sm90/kernel.cuh"

template void fastbackend::gemm::launch_sm90<true>(const Params&, Queue);
