// `spelled_out` of hashing.py, in one pass over memory.
#include <cstdint>

extern "C" int hash_positions(uint32_t* out, int64_t count, int64_t first, int64_t second) {
#pragma omp parallel for if (count >= 1 << 16)
  for (int64_t position = 0; position < count; ++position) {
    uint32_t bits = (uint32_t(position) ^ uint32_t(first)) * 0x9E3779B1u;
    bits = ((bits ^ (bits >> 16)) + uint32_t(second)) * 0x85EBCA6Bu;
    out[position] = (bits ^ (bits >> 13)) * 0xC2B2AE35u;
  }
  return 0;
}
