#include "attention/sm90/kernel.cuh"

namespace fastbackend::attention {
template void launch_sm90<Fp16, E4m3, ListedMask>(const Params&, Width, Queue);
}
