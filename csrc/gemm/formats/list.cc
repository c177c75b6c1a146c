#include "gemm/formats/format.h"

namespace fastbackend::gemm {

// Each is defined in the file of its name. Where two run the same tile, the earlier one does.
Format sixteen_bits(), e4m3(), e4m3_long(), e4m3_blocks_wide(), e4m3_blocks();
Format lossless(), int4_symmetric(), int4_zeros(), fp4();

std::span<const Format> formats() {
  static const Format kFormats[] = {sixteen_bits(),     e4m3(),        e4m3_long(),
                                    e4m3_blocks_wide(), e4m3_blocks(), lossless(),
                                    int4_symmetric(),   int4_zeros(),  fp4()};
  return kFormats;
}

}  // namespace fastbackend::gemm
