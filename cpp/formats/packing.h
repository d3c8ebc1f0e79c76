// Where the bits of each quantized code lie; see docs/formats.md.
//
// One output's block of 32 codes is stored in `bits` words. A step is four consecutive k, which
// take the four bytes of a word alike, so a packing describes one byte.
//
// These headers are compiled for several instruction sets, so they hold data and no functions.

#pragma once

namespace bfc {

constexpr int kPanel = 16;  // outputs whose words are stored side by side
constexpr int kBlock = 32;  // K is padded to a multiple of this
constexpr int kBlockSteps = kBlock / 4;
constexpr int kSupergroup = 256;  // weights along K whose int8 scales share a float

// A run of bits in each byte of one of a block's words. One that is unused has no width.
struct Field {
  int word, shift, width;
};

enum class Meaning {
  kTwosComplement,
  kBiased,  // the code plus 2^(bits - 1)
  kIndex,   // of one of 16 int8 values in a table
};

struct Packing {
  int bits;
  Meaning meaning;
  Field steps[kBlockSteps][3];  // each step's fields, from the code's lowest bits up
};

}  // namespace bfc
