// The figures that depend on a CPU model, and not only on its instructions. A `Tuning` shapes the
// kernels' loops, so each line of targets.def names one to be compiled with. Where models that
// share a line want other figures, those are in `Core`, which kernels read as they run. No figure
// here can make a result wrong, though some of a `Tuning`'s change the order of additions.
//
// This header is compiled for several instruction sets, so it holds data and no functions.

#pragma once

namespace bfc::cpu {

// The sums that a kernel keeps in registers. A larger tile loads less for each multiplication,
// until its sums and operands no longer fit in the registers.
struct Tile {
  int rows, width;
};

// The largest tile of each kernel, which is in kernels/, in the file of its name. For int8, the
// widths of `outer` and `band` are multiples of 4.
struct Tiles {
  Tile outer;  // rows of x, and vectors of columns
  Tile band;   // steps of the depth, and vectors of columns
  Tile dot;    // rows of x, and columns
  Tile lane;   // vectors of rows of x, and columns
  Tile panel;  // rows of x, and vectors of columns
  Tile flat;   // the panel kernel with very few rows, which need more vectors to keep it busy
  // The band and lane kernels read the weights as they lie. With more rows of x than these, it pays
  // to repack the weights for the outer kernel.
  int most_band_rows, most_lane_rows;
};

struct Tuning {
  Tiles floats, integers;
  // How many runs of memory one core reads fastest side by side.
  int memory_streams;
  // Whether the hardware fetches too few lines ahead of a stream, so that kernels must ask for
  // more.
  bool weak_prefetcher;
  // Whether each core has 1 MB of L2 or more. Packed weights are then kept there, not in L1.
  bool large_l2;
  // The most rows of x that the lane kernel puts in one vector. It is all of a float32 vector's
  // lanes, or 4 where the target's header has SplatQuarter.
  int rows_in_a_vector;
  // For quantized weights and rounded x: the tile of rounded_strips.h, as rows of x and vectors of
  // columns. It is for targets that have an instruction for dot products of bytes.
  Tile rounded_strip = {};
};

struct Core {
  const char* name;  // of the model that the figures were timed on
  // If not zero, kernels for a large L2 prefetch streams of weights this many bytes ahead, and only
  // as far as L2. Otherwise they prefetch into L1, a few lines ahead.
  int l2_lead;
};

// The figures for the CPU that this process runs on, which core_model.cc chooses.
extern const Core kCore;

namespace tuning {

// Not timed. It is sized for 16 registers and no fused multiply-add, as in SSE2.
constexpr Tuning kBaseline = {
    .floats = {.outer = {.rows = 4, .width = 2},
               .band = {.rows = 4, .width = 2},
               .dot = {.rows = 3, .width = 3},
               .lane = {.rows = 2, .width = 4},
               .panel = {.rows = 2, .width = 4},
               .flat = {.rows = 2, .width = 4},
               .most_band_rows = 24,
               .most_lane_rows = 128},
    .integers = {.outer = {.rows = 2, .width = 4},
                 .band = {.rows = 1, .width = 4},
                 .dot = {.rows = 3, .width = 2},
                 .lane = {.rows = 2, .width = 3},
                 .panel = {.rows = 2, .width = 4},
                 .flat = {.rows = 2, .width = 4},
                 .most_band_rows = 12,
                 .most_lane_rows = 64},
    .memory_streams = 8,
    .weak_prefetcher = false,
    .large_l2 = false,
    .rows_in_a_vector = 4,
};

// Timed on an AMD Zen 3, with AVX2's 16 registers.
constexpr Tuning kZen3 = {
    // Twelve sums hide the latency of two FMA pipes, and leave four registers for operands.
    .floats = {.outer = {.rows = 6, .width = 2},
               .band = {.rows = 6, .width = 2},
               .dot = {.rows = 6, .width = 2},
               .lane = {.rows = 2, .width = 6},
               .panel = {.rows = 6, .width = 2},
               .flat = {.rows = 2, .width = 4},
               .most_band_rows = 24,
               .most_lane_rows = 128},
    // Integer sums have no latency to hide, and weights in L1 cost no instruction of their own. So
    // the best tile has one row of x, and spends two broadcasts on eight vectors.
    .integers = {.outer = {.rows = 1, .width = 8},
                 .band = {.rows = 2, .width = 4},
                 .dot = {.rows = 5, .width = 2},
                 .lane = {.rows = 2, .width = 4},
                 .panel = {.rows = 1, .width = 8},
                 .flat = {.rows = 2, .width = 4},
                 .most_band_rows = 12,
                 .most_lane_rows = 64},
    // It reads fastest in eight streams that are left to its own prefetcher.
    .memory_streams = 8,
    .weak_prefetcher = false,
    .large_l2 = false,  // 512 KB
    .rows_in_a_vector = 8,
};

// Not timed on a CPU that takes it. It is Zen 3's, with integer tiles of twelve sums, since a VNNI
// product has the latency of an FMA and needs no temporary.
constexpr Tuning kAvxVnni = {
    .floats = kZen3.floats,
    .integers = {.outer = {.rows = 3, .width = 4},
                 .band = {.rows = 2, .width = 4},
                 .dot = {.rows = 6, .width = 2},
                 .lane = {.rows = 2, .width = 6},
                 .panel = {.rows = 2, .width = 4},
                 .flat = {.rows = 2, .width = 4},
                 .most_band_rows = 12,
                 .most_lane_rows = 64},
    .memory_streams = kZen3.memory_streams,
    .weak_prefetcher = kZen3.weak_prefetcher,
    .large_l2 = kZen3.large_l2,
    .rows_in_a_vector = kZen3.rows_in_a_vector,
    .rounded_strip = {.rows = 4, .width = 2},
};

// Timed on an Intel Skylake server, with AVX-512's 32 registers.
constexpr Tuning kSkylake = {
    // 24 sums leave eight registers for operands. A multiplication can broadcast x by itself, so a
    // tall panel tile of one vector unpacks the fewest codes at no other cost.
    .floats = {.outer = {.rows = 6, .width = 4},
               .band = {.rows = 6, .width = 4},
               .dot = {.rows = 6, .width = 4},
               .lane = {.rows = 4, .width = 6},
               .panel = {.rows = 16, .width = 1},
               .flat = {.rows = 4, .width = 2},
               .most_band_rows = 48,
               .most_lane_rows = 64},
    // Without VNNI, x takes two registers and each product a temporary, so fewer are left for sums.
    .integers = {.outer = {.rows = 4, .width = 4},
                 .band = {.rows = 3, .width = 4},
                 .dot = {.rows = 6, .width = 4},
                 .lane = {.rows = 4, .width = 4},
                 .panel = {.rows = 4, .width = 2},
                 .flat = {.rows = 4, .width = 2},
                 .most_band_rows = 48,
                 .most_lane_rows = 64},
    // Four streams that the kernels prefetch are up to 30% faster than eight that they do not.
    .memory_streams = 4,
    .weak_prefetcher = true,
    .large_l2 = true,  // 1 MB, and far quicker than its L3
    // A row in each of 16 lanes would waste many of them, and leave too few sums to keep the
    // multipliers busy.
    .rows_in_a_vector = 4,
};

// Timed on an AMD Zen 4. It has Skylake's float tiles, and larger integer ones, which follow from
// the instructions: a VNNI product needs no temporary.
constexpr Tuning kAvx512Vnni = {
    .floats = kSkylake.floats,
    .integers = {.outer = {.rows = 6, .width = 4},
                 .band = {.rows = 3, .width = 4},
                 .dot = {.rows = 6, .width = 4},
                 .lane = {.rows = 4, .width = 6},
                 .panel = {.rows = 8, .width = 2},
                 .flat = {.rows = 4, .width = 2},
                 .most_band_rows = 32,
                 .most_lane_rows = 64},
    .memory_streams = kSkylake.memory_streams,
    .weak_prefetcher = kSkylake.weak_prefetcher,
    .large_l2 = kSkylake.large_l2,
    .rows_in_a_vector = kSkylake.rows_in_a_vector,
    // Twelve sums and their twelve totals. Six rows by two vectors are 2% slower.
    .rounded_strip = {.rows = 4, .width = 3},
};

// Not timed. Four of NEON's vectors span a panel, or a cache line of float32, and 24 sums leave
// eight of its 32 registers for operands.
constexpr Tuning kArm = {
    .floats = {.outer = {.rows = 6, .width = 4},
               .band = {.rows = 6, .width = 4},
               .dot = {.rows = 6, .width = 4},
               .lane = {.rows = 4, .width = 6},
               .panel = {.rows = 4, .width = 4},
               .flat = {.rows = 2, .width = 4},
               .most_band_rows = 24,
               .most_lane_rows = 128},
    .integers = {.outer = {.rows = 6, .width = 4},
                 .band = {.rows = 4, .width = 4},
                 .dot = {.rows = 4, .width = 4},
                 .lane = {.rows = 4, .width = 6},
                 .panel = {.rows = 4, .width = 4},
                 .flat = {.rows = 2, .width = 4},
                 .most_band_rows = 12,
                 .most_lane_rows = 64},
    .memory_streams = 8,
    .weak_prefetcher = false,
    .large_l2 = false,
    .rows_in_a_vector = 4,
    .rounded_strip = {.rows = 3, .width = 4},
};

// Not timed. smmla takes rows in pairs.
constexpr Tuning kArmI8mm = {
    .floats = kArm.floats,
    .integers = kArm.integers,
    .memory_streams = kArm.memory_streams,
    .weak_prefetcher = kArm.weak_prefetcher,
    .large_l2 = kArm.large_l2,
    .rows_in_a_vector = kArm.rows_in_a_vector,
    .rounded_strip = {.rows = 6, .width = 2},
};

}  // namespace tuning
}  // namespace bfc::cpu
