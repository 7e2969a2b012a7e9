// Attention in 8 bits: Q K^T in INT8, and P V in e4m3 on Hopper and in 16 bits elsewhere.
//
// K loses its mean over the tokens, which changes no softmax, and has a scale for each tile of keys. Q has
// one for each token. An e4m3 V loses its mean too, which the output gets back, and has a scale for each
// channel. A key that no query sees counts towards none of these, and stands in memory as zeros.
#pragma once

#include "attention/api.h"

namespace ltx::attention {

constexpr int kInt8BlockN = 128;

// An additive mask hides a key if it puts it this far below another.
constexpr int kHiddenGap = 2048;

// Of each KV head, for each channel.
enum Statistic { kKeyMean, kValueMean, kValueScale, kStatistics };
enum Partial { kCount, kKeySum, kValueSum, kValueMin, kValueMax, kPartials };

enum KeyState : uint8_t { kSeen = 1, kBiased = 2 };  // bits

// The workspace's parts. The first index of each runs over batch * kv_heads.
struct Int8Workspace {
  // [tile][K, then V^T if that is e4m3], as the bytes will lie in shared memory: see prepare.cuh.
  uint8_t* tiles = nullptr;
  float* key_scales = nullptr;    // [tile]; negative if the mask changes any of its scores
  float* statistics = nullptr;    // [kStatistics][head_dim]
  float* partials = nullptr;      // [split][kPartials][head_dim]
  uint8_t* key_states = nullptr;  // [key], with a mask
};

// There are keys, head_dim is 64 or 128, a mask is the same for all queries, a window is causal, and the card
// has tensor cores for the dtype.
struct Int8Params : Params {
  Int8Workspace parts;
  int key_tiles = 0, splits = 0;
};

struct Int8Plan {
  Kernel kernel = Kernel::kMma;  // or kWgmma
  bool turing = false;
  int shared_bytes = 0;
  int splits = 1;  // of the keys, for their statistics
  int64_t workspace_floats = 0;
};

Int8Plan make_int8_plan(const Params& params, const DeviceFacts& device);

// Sets the parts' places in `params.workspace`, and returns its floats.
int64_t lay_out(Int8Params& params, const Int8Plan& plan);

Status forward(const Params& params, const Int8Plan& plan, const DeviceFacts& device, Stream stream);

}  // namespace ltx::attention
