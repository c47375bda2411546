// The activations that other kernels apply on the way, and their gradients.
#pragma once

#include "functions.h"

namespace {

inline Vector clamped(Vector x, Vector least, Vector most) { return x < least ? least : x > most ? most : x; }

// Mish is x times a share, which is tanh(softplus(x)). This gives the share and its slope.
inline void softplus_gate(Vector x, Vector& share, Vector& slope) {
  const Vector power = exponential(x > 20.f ? filled(20) : x), gate = power * (power + 2), inverse = 1 / (gate + 2);
  share = gate * inverse, slope = x > 20.f ? Vector{} : 4 * power * (power + 1) * inverse * inverse;
}

// As activation_kinds.py has it.
struct Activation {
  enum : int { kNone, kClamp, kLeakyRelu, kHardswish, kSilu, kMish } kind;
  float first, second;

  Vector operator()(Vector x) const {
    if (kind == kNone) return x;
    if (kind == kClamp) return clamped(x, filled(first), filled(second));
    if (kind == kLeakyRelu) return x > 0.f ? x : x * first;
    if (kind == kHardswish) return x * clamped(x + 3, filled(0), filled(6)) * (1.f / 6);
    if (kind == kSilu) return x * sigmoid(x);
    Vector share, slope;
    softplus_gate(x, share, slope);
    return x * share;
  }

  // Takes the gradient of the result to that of x.
  Vector backward(Vector x, Vector gradient) const {
    if (kind == kClamp) return x <= first ? Vector{} : x >= second ? Vector{} : gradient;
    if (kind == kLeakyRelu) return x > 0.f ? gradient : gradient * first;
    if (kind == kHardswish) return x <= -3.f ? Vector{} : x < 3.f ? gradient * (x * (1.f / 3) + 0.5f) : gradient;
    Vector share, slope;
    if (kind == kSilu) share = sigmoid(x), slope = share * (1 - share);
    else softplus_gate(x, share, slope);
    return gradient * (share + x * slope);
  }
};

}  // namespace
