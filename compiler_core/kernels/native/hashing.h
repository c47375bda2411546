// `spelled_out` of hashing.py, for one position or a vector of them.
#pragma once

#include <cstdint>

template <class Positions>
inline Positions hashed(Positions positions, uint32_t first, uint32_t second) {
  Positions bits = (positions ^ first) * 0x9E3779B1u;
  bits = ((bits ^ (bits >> 16)) + second) * 0x85EBCA6Bu;
  return (bits ^ (bits >> 13)) * 0xC2B2AE35u;
}
