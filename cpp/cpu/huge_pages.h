// Asks Linux for huge pages, which XLA never does. This changes no value, and may do nothing: on
// other systems, where huge pages are turned off, or when none is free.

#pragma once

#include <cstdint>

namespace bfc::cpu {

// Until this is called, results ask for huge pages and weights stay where they are.
void UseHugePages(bool for_results, bool for_weights);

// A large result is usually fresh memory, and faulting it in 4 KB at a time takes longer than
// computing it. This is only advice for the faults to come, which follow the NUMA policy as usual.
void PrepareOutput(void* data, int64_t bytes);

// Streams of weights stall at every small page. So weights that calls keep finding at one address
// are copied to huge pages, at the same address, by their 256th read. Pages that another process
// shares, or that have a NUMA policy, are left alone.
void NoteWeights(const void* data, int64_t bytes);

}  // namespace bfc::cpu
