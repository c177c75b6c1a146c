#include "attention/sm90/kernel.cuh"

namespace fastbackend::attention {
template void launch_sm90<Bf16, Bf16, BandMask>(const Params&, Width, Queue);
}
