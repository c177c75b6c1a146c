#include "attention/sm90/kernel.cuh"

namespace fastbackend::attention {
template void launch_sm90<Fp16, Fp16, ListedMask>(const Params&, Width, Queue);
}
