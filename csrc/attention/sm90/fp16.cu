#include "attention/sm90/kernel.cuh"

namespace fastbackend::attention {
template void launch_sm90<Fp16, Fp16, BandMask>(const Params&, Width, Queue);
}
